// Runs npm's oidc-provider on loopback: node provider.mjs FOLDER PORT REDIRECT_URI
// Like a company's provider, it registers no clients and gives opaque access tokens. Any name signs in.
import { createRequire } from "node:module";

const [folder, port, redirect] = process.argv.slice(2);
const { default: Provider } = await import(createRequire(`${folder}/`).resolve("oidc-provider"));

const client = { client_id: "gateway", client_secret: "the secret: of the gateway", redirect_uris: [redirect] };
const provider = new Provider(`http://localhost:${port}`, {
  clients: [{ ...client, grant_types: ["authorization_code", "refresh_token"] }],
  claims: { openid: ["sub"], email: ["email"], groups: ["groups"] },
  findAccount: (_, sub) => ({
    accountId: sub,
    claims: () => ({ sub, email: `${sub}@example.com`, groups: sub === "ada" ? ["finance"] : [] }),
  }),
  pkce: { required: () => true },
  rotateRefreshToken: true,
});
provider.listen(Number(port), "127.0.0.1");
