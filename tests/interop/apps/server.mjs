// An MCP server on stdio with an app. Its arguments are its name and the file with the app's page.
import { readFileSync } from "node:fs";
import { McpServer } from "@modelcontextprotocol/server";
import { StdioServerTransport } from "@modelcontextprotocol/server/stdio";
import {
  RESOURCE_MIME_TYPE,
  getUiCapability,
  registerAppResource,
  registerAppTool,
} from "@modelcontextprotocol/ext-apps/server";

const [name, page] = process.argv.slice(2);
const server = new McpServer({ name, version: "1" });
// Every such server gives its view the same URI.
const uri = "ui://counter/view.html";
const text = (value) => ({ content: [{ type: "text", text: value }] });
const hostsApps = () => Boolean(getUiCapability(server.server.getClientCapabilities()));
const forApp = { _meta: { ui: { visibility: ["app"] } } };
let count = 0;

registerAppResource(server, "view", uri, {}, async () => ({
  contents: [{ uri, mimeType: RESOURCE_MIME_TYPE, text: `<title>${name}</title>${readFileSync(page)}` }],
}));
registerAppTool(server, "show", { _meta: { ui: { resourceUri: uri } } }, async () =>
  text(hostsApps() ? `${name} in a view` : `${name} as text`),
);
registerAppTool(server, `add_to_${name}`, forApp, async () => text(`${name} counts ${++count}`));
registerAppTool(server, "reset", forApp, async () => text(`${name} is reset`));
registerAppTool(server, "clear", forApp, async () => text(`${name} is clear`));
registerAppTool(server, `plan_${name}`, { _meta: { ui: { visibility: ["model"] } } }, async () => text("planned"));
server.server.oninitialized = () => {
  if (hostsApps()) registerAppTool(server, "zoom", forApp, async () => text("zoomed"));
};
await server.connect(new StdioServerTransport());
