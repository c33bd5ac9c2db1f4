// The app. It shows its tool's result, and its button calls a tool by the name that its server gave it.
import { App } from "@modelcontextprotocol/ext-apps";

const app = new App({ name: "counter", version: "1" });
const show = (result) => (document.querySelector("output").textContent = result.content[0].text);
app.ontoolresult = show;
document.querySelector("button").onclick = () =>
  app.callServerTool({ name: `add_to_${document.title}`, arguments: {} }).then(show);
app.connect();
