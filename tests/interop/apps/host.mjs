// A host of apps. Like real ones, it lets an app call only a tool that the server lists for apps.
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import {
  AppBridge,
  PostMessageTransport,
  RESOURCE_MIME_TYPE,
  getToolUiResourceUri,
} from "@modelcontextprotocol/ext-apps/app-bridge";

window.showTool = async (name, key) => {
  const about = { name: "host", version: "1" };
  const extensions = { "io.modelcontextprotocol/ui": { mimeTypes: [RESOURCE_MIME_TYPE] } };
  const client = new Client(about, { capabilities: { extensions } });
  const requestInit = { headers: { Authorization: `Bearer ${key}` } };
  await client.connect(new StreamableHTTPClientTransport(new URL("/mcp", location), { requestInit }));
  const tools = new Map((await client.listTools()).tools.map((tool) => [tool.name, tool]));
  const { contents } = await client.readResource({ uri: getToolUiResourceUri(tools.get(name)) });
  const result = await client.callTool({ name, arguments: {} });

  const frame = document.body.appendChild(document.createElement("iframe"));
  frame.sandbox = "allow-scripts";
  const bridge = new AppBridge(null, about, { serverTools: {} });
  bridge.oncalltool = (params) => {
    if (!tools.get(params.name)?._meta.ui.visibility.includes("app")) throw new Error("Not a tool of the app");
    return client.callTool(params);
  };
  bridge.oninitialized = () => bridge.sendToolResult(result);
  await bridge.connect(new PostMessageTransport(frame.contentWindow, frame.contentWindow));
  frame.srcdoc = contents[0].text;
};
