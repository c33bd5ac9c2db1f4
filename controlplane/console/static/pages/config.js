// The resources of each kind.

import { describe, isOwnersKind, nounOf, titleOf } from "../forms/kinds.js";
import { answerTo } from "../lib/answers.js";
import { asInFile } from "../lib/api.js";
import { ago } from "../lib/format.js";
import { isOwner, isScoped, mayPlan } from "../lib/live.js";
import { href } from "../lib/routes.js";
import { component, h } from "../lib/view.js";
import { pageLinks } from "../parts/paging.js";
import { buttonLink, card, chip, empty, heading, shown, table } from "../parts/widgets.js";

const PAGE_SIZE = 200;

/** @param {string} kind */
const isSeen = (kind) => !(isScoped() && isOwnersKind(kind));

export const ConfigPage = component((/** @type {Query} */ { kind = "backends", page }) => {
  const answer = answerTo(async (signal) => {
    const about = await describe(kind, signal);
    const reply = await asInFile(`List${about.plural}`, { pageSize: PAGE_SIZE, pageToken: page }, signal);
    return { ...about, resources: reply[kind] ?? [], nextPageToken: reply.next_page_token };
  });
  const tab = (/** @type {string} */ each) =>
    h("a", { href: href("config", { kind: each }), "aria-current": each === kind && "page" }, titleOf(each));

  /** @type {(resource: Json, keys: string[]) => View[]} */
  const row = (resource, keys) => [
    [
      h("strong", h("a", { href: href("edit", { kind, name: resource.name }) }, resource.name)),
      " ",
      resource.suspended && chip("suspended", "bad"),
    ],
    keys
      .filter((key) => key in resource && key !== "api_key")
      .map((key) => h("div.wrap", h("span.muted", `${key} `), [resource[key]].flat().join(", "))),
    resource.metadata?.source ? h("span.wrap", resource.metadata.source) : h("span.muted", "the API"),
    ago(resource.metadata?.update_time),
  ];

  return () => [
    heading(
      "Config",
      kind === "identities" && "Keys are made, rotated and revoked on their identity's page.",
      buttonLink("History", "versions"),
      (isOwnersKind(kind) ? isOwner() : mayPlan()) && buttonLink(`New ${nounOf(kind)}`, "edit", { kind }),
    ),
    shown(answer, ({ kinds, usualKeys, resources, nextPageToken }) => [
      h("nav.kinds", { "aria-label": "Kinds" }, kinds.filter(isSeen).map(tab)),
      (page || nextPageToken) && opener(kind),
      card(
        null,
        resources.length
          ? table(["Name", "Settings", "Kept in", "Changed"], resources, (each) => row(each, usualKeys))
          : empty(isScoped() ? "There are none in your scope." : "There are none yet."),
        pageLinks(nextPageToken),
      ),
    ]),
  ];
});

/**
 * In a long list, typing a name is quicker than turning pages.
 * @param {string} kind
 */
function opener(kind) {
  function onSubmit(/** @type {Event & {target: HTMLFormElement}} */ event) {
    event.preventDefault();
    location.hash = href("edit", { kind, name: String(new FormData(event.target).get("wanted")).trim() });
  }
  const label = `The name of any ${nounOf(kind)}`;
  const input = h("input.grow", { name: "wanted", required: true, "aria-label": label, placeholder: label });
  return h("form.toolbar", { onSubmit }, input, h("button", "Open"));
}
