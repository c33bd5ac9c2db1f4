// Runs npm's oidc-provider on loopback: node provider.mjs FOLDER PORT REDIRECT_URI
// Any name signs in. Its access tokens are JWTs for whichever resource was asked for.
import { createRequire } from "node:module";

const [folder, port, redirect] = process.argv.slice(2);
const { default: Provider } = await import(createRequire(`${folder}/`).resolve("oidc-provider"));

const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: [
    {
      client_id: "gateway",
      client_secret: "the secret: of the gateway",
      redirect_uris: [redirect],
      grant_types: ["authorization_code", "refresh_token", "client_credentials"],
    },
  ],
  scopes: ["openid", "offline_access", "tools"],
  pkce: { required: () => true },
  rotateRefreshToken: true,
  extraTokenClaims: (_, token) => ({ groups: token.accountId === "ada" ? ["finance"] : [] }),
  features: {
    clientCredentials: { enabled: true },
    registration: { enabled: true },
    revocation: { enabled: true },
    resourceIndicators: {
      getResourceServerInfo: (_, audience) => ({ audience, scope: "tools", accessTokenFormat: "jwt" }),
    },
  },
});
provider.listen(Number(port), "127.0.0.1");
