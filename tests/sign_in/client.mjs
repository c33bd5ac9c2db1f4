// The official TypeScript client, given only a URL: node client.mjs FOLDER URL
// It prints the page to open. Then it lists the tools, loses its access token, and calls one after a refresh.
import { once } from "node:events";
import { createServer } from "node:http";
import { createRequire } from "node:module";

const [folder, url] = process.argv.slice(2);
const sdk = await import(createRequire(`${folder}/`).resolve("@modelcontextprotocol/client"));

const listener = createServer().listen(0, "127.0.0.1");
await once(listener, "listening");
const redirectUrl = `http://127.0.0.1:${listener.address().port}/callback`;
const kept = {};
const authProvider = {
  redirectUrl,
  clientMetadata: { client_name: "TypeScript client", redirect_uris: [redirectUrl] },
  clientInformation: () => kept.client,
  saveClientInformation: (client) => void (kept.client = client),
  tokens: () => kept.tokens,
  saveTokens: (tokens) => void (kept.tokens = tokens),
  codeVerifier: () => kept.verifier,
  saveCodeVerifier: (verifier) => void (kept.verifier = verifier),
  discoveryState: () => kept.discovery,
  saveDiscoveryState: (discovery) => void (kept.discovery = discovery),
  redirectToAuthorization: (page) => console.error(page.href),
};
const transport = () => new sdk.StreamableHTTPClientTransport(new URL(url), { authProvider });
const client = () => new sdk.Client({ name: "test", version: "1" });

const first = transport();
await client().connect(first).catch((error) => {
  if (!(error instanceof sdk.UnauthorizedError)) throw error;
});
const [request, response] = await once(listener, "request");
response.end("Signed in");
await first.finishAuth(new URL(request.url, redirectUrl).searchParams);

const signedIn = client();
await signedIn.connect(transport());
await signedIn.listTools();
kept.tokens.access_token = "lost";
const result = await signedIn.callTool({ name: "bank__read_balance", arguments: {} });
console.log(JSON.stringify({ id: 2, result }));
process.exit();
