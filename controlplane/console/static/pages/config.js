// The resources of each kind, and the editor of one. Every change is shown as a dry run first.

import { action, dialog } from "../lib/actions.js";
import { api, ask } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { ago, base64Of } from "../lib/format.js";
import { mayEdit, mayPlan, poll } from "../lib/live.js";
import { planReport } from "../lib/plan.js";
import { href } from "../lib/routes.js";
import { Settings, TypedSecret } from "../lib/settings.js";
import { card, chip, code, empty, heading, labelled, pageLinks, table } from "../lib/widgets.js";
import { yaml } from "../lib/yaml.js";

// The keys with which a new resource's form starts, and which its row in the list shows.
const USUAL_KEYS = {
  backends: ["urls", "openapi"],
  identities: ["groups", "api_key"],
  policies: ["subjects", "allow", "deny"],
  approvals: ["tools", "when", "by"],
  guards: ["subjects", "tools"],
  limits: ["subjects", "tools", "rate"],
  admins: ["subjects", "role", "scope"],
  issuers: ["url"],
};
const PAGE_SIZE = 200;

const titleOf = (kind) => kind[0].toUpperCase() + kind.slice(1).replaceAll("_", " ");

/** Gives a resource with the keys of the config file, and without those that are not set. */
export const asInFile = (method, request, signal) => api(`${method}?form=file`, request, signal);

async function describe(kind, signal) {
  const schema = await ask("schema.json", { signal });
  const kinds = Object.keys(schema.properties).filter((each) => schema.properties[each].items);
  if (!kinds.includes(kind)) throw new Error(`There is no kind of resource called ${kind}.`);
  return { schema, kinds, message: schema.properties[kind].items.$ref.split("/").at(-1) };
}

export async function configPage({ kind = "backends", page = "" }, signal) {
  const { kinds } = await describe(kind, signal);
  const method = `List${kind.replace(/(?:^|_)(.)/g, (_, letter) => letter.toUpperCase())}`;
  const reply = await asInFile(method, { pageSize: PAGE_SIZE, pageToken: page }, signal);
  const summary = (resource) =>
    (USUAL_KEYS[kind] ?? [])
      .filter((key) => key in resource && key !== "api_key")
      .map((key) => h("div", h("span.muted", `${key} `), [resource[key]].flat().join(", ")));
  const row = (resource) => [
    [
      h("strong", h("a", { href: href("edit", { kind, name: resource.name }) }, resource.name)),
      " ",
      resource.suspended && chip("suspended", "bad"),
    ],
    summary(resource),
    resource.metadata?.source ?? h("span.muted", "the API"),
    ago(resource.metadata?.update_time),
  ];
  const tab = (each) =>
    h("a", { href: href("config", { kind: each }), "aria-current": each === kind && "page" }, titleOf(each));
  return [
    heading(
      "Config",
      kind === "identities" && "Keys are made, rotated and revoked on their identity's page.",
      h("a.button", { href: href("versions") }, "History"),
      mayPlan() && h("a.button", { href: href("edit", { kind }) }, `Add to ${kind.replaceAll("_", " ")}`),
    ),
    h("nav.kinds", { "aria-label": "Kinds" }, kinds.map(tab)),
    card(
      null,
      reply[kind]
        ? table(["Name", "Settings", "Kept in", "Changed"], reply[kind].map(row))
        : empty("There are none yet."),
      pageLinks(page, reply.next_page_token),
    ),
  ];
}

/** The YAML of a resource. It holds no secret: a file names each by its variable. */
export function fileText(kind, stored) {
  const { etag, metadata, files, ...resource } = stored;
  const isSecret = (value) => value instanceof TypedSecret || typeof value?.redacted === "string";
  const named = (key, value) =>
    isSecret(value) ? { env: `YOUR_${key.toUpperCase().replace(/\W/g, "_")}` } : value;
  return yaml({ [kind]: [JSON.parse(JSON.stringify(resource, named))] });
}

export async function editPage({ kind, name }, signal) {
  const { schema, message } = await describe(kind, signal);
  const stored = name ? await asInFile(`Get${message}`, { name }, signal) : {};
  const source = stored.metadata?.source;
  const form = new Settings(schema).message(
    message,
    stored,
    name ? [] : ["name", ...(USUAL_KEYS[kind] ?? [])],
  );
  form.element.querySelector("[aria-label=name]").readOnly = Boolean(name);
  const upload = h("input", { type: "file", accept: ".json,.yaml,.yml" });

  async function done() {
    await poll();
    location.hash = href("config", { kind });
  }

  async function preview() {
    const resource = form.read();
    const [file] = upload.files;
    if (file) Object.assign(resource, { openapi: file.name, files: { [file.name]: await base64Of(file) } });
    const plan = await api("Apply", {
      resources: { [kind]: [resource] },
      validateOnly: true,
      takeOver: true,
    });
    if (!name && !plan.created.length) throw new Error(`${kind}/${resource.name} exists already.`);
    if (source) {
      const advice = `Put this in ${source}, and keep its secrets and variables as they are there.`;
      return dialog("The change to make in the file", [
        planReport(plan),
        h("p", advice),
        code(fileText(kind, resource)),
      ]);
    }
    const field = message === "AdminRole" ? "admin" : message[0].toLowerCase() + message.slice(1);
    const request = { [field]: { ...resource, etag: stored.etag } };
    const run = () => api(`${name ? "Update" : "Create"}${message}`, request).then(done);
    dialog("Save this change?", planReport(plan), { label: "Save", run, allowed: mayEdit(resource.name) });
  }

  async function remove() {
    const report = planReport(await api("PlanDelete", { kind, name }));
    if (source)
      return dialog("The change to make in the file", [report, h("p", `Remove ${name} from ${source}.`)]);
    const run = () => api(`Delete${message}`, { name, etag: stored.etag }).then(done);
    dialog(`Delete ${name}?`, report, { label: "Delete", run, allowed: mayEdit(name) });
  }

  return [
    heading(
      name ?? `New in ${kind.replaceAll("_", " ")}`,
      h("a", { href: href("config", { kind }) }, titleOf(kind)),
    ),
    source &&
      h(
        "p.callout.warn",
        `${source} owns this. The console checks your change, and gives the YAML to put there.`,
      ),
    card(
      null,
      form.element,
      kind === "backends" &&
        !source &&
        labelled("Upload an OpenAPI document, in place of a URL in openapi", upload),
      h(
        "div.action",
        action("Preview the change", preview, { kind: "primary", allowed: mayPlan() }),
        name && action("Delete…", remove, { allowed: mayPlan() }),
      ),
    ),
  ];
}
