// Runs npm's oidc-provider on loopback: node provider.mjs FOLDER PORT REDIRECT_URI JWK
// It signs users in to the gateway, registers clients, and gives JWTs for any resource. Any name signs in.
import { createRequire } from "node:module";

const [folder, port, redirect, jwk] = process.argv.slice(2);
const { default: Provider } = await import(createRequire(`${folder}/`).resolve("oidc-provider"));

const grant_types = ["authorization_code", "refresh_token"];
const provider = new Provider(`http://localhost:${port}`, {
  clients: [
    { client_id: "gateway", client_secret: "the secret of the gateway", redirect_uris: [redirect], grant_types },
    {
      client_id: "signer",
      token_endpoint_auth_method: "private_key_jwt",
      jwks: { keys: [JSON.parse(jwk)] },
      grant_types: ["client_credentials"],
      response_types: [],
    },
  ],
  scopes: ["openid", "offline_access", "read", "write"],
  claims: { openid: ["sub"], email: ["email"] },
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, email: `${sub}@example.com` }) }),
  conformIdTokenClaims: false,
  pkce: { required: () => true },
  rotateRefreshToken: true,
  features: {
    clientCredentials: { enabled: true },
    registration: { enabled: true },
    revocation: { enabled: true },
    resourceIndicators: {
      getResourceServerInfo: (_, audience) => ({ audience, scope: "read write", accessTokenFormat: "jwt" }),
    },
  },
});
provider.listen(Number(port), "127.0.0.1");
