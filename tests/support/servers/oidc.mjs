// Runs npm's oidc-provider on loopback: node oidc.mjs FOLDER SETTINGS. oidc.py describes the settings.
import { createRequire } from "node:module";

const [folder, settings] = process.argv.slice(2);
const { port, url, clients, groups, scopes } = JSON.parse(settings);
const { default: Provider } = await import(createRequire(`${folder}/`).resolve("oidc-provider"));

const forResources = {
  scopes: ["openid", "offline_access", ...scopes],
  conformIdTokenClaims: false,
  extraTokenClaims: (_, token) => ({ groups: groups[token.accountId] ?? [] }),
  features: {
    clientCredentials: { enabled: true },
    registration: { enabled: true },
    revocation: { enabled: true },
    resourceIndicators: {
      getResourceServerInfo: (_, audience) => ({ audience, scope: scopes.join(" "), accessTokenFormat: "jwt" }),
    },
  },
};
const provider = new Provider(url, {
  clients,
  claims: { openid: ["sub"], email: ["email"], groups: ["groups"] },
  findAccount: (_, sub) => ({
    accountId: sub,
    claims: () => ({ sub, email: `${sub}@example.com`, groups: groups[sub] ?? [] }),
  }),
  pkce: { required: () => true },
  rotateRefreshToken: true,
  ...(scopes.length ? forResources : {}),
});
provider.proxy = true;
// Its pages would load a font from another host.
provider.use(async (context, next) => {
  await next();
  if (typeof context.body === "string") context.body = context.body.replace(/@import url\(.*?\);/, "");
});
provider.listen(port, "127.0.0.1");
