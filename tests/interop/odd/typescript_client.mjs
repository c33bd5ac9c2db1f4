// Lists and calls every tool at a URL with the official TypeScript SDK, and prints what came of it as JSON.
const [sdk, url, pattern] = process.argv.slice(2);
const { Client } = await import(`${sdk}/client/index.js`);
const { StreamableHTTPClientTransport } = await import(`${sdk}/client/streamableHttp.js`);

const client = new Client({ name: "test", version: "1" });
await client.connect(new StreamableHTTPClientTransport(new URL(url)));
const { tools } = await client.listTools();
const results = {};
for (const { name } of tools.filter((tool) => new RegExp(pattern).test(tool.name))) {
  results[name] = await client.callTool({ name, arguments: {} });
}
console.log(JSON.stringify({ tools, results, prompts: (await client.listPrompts()).prompts }));
await client.close();
