// The result of a trial call.

import { duration, isJson, number, pretty } from "../lib/format.js";
import { live } from "../lib/live.js";
import { component, h } from "../lib/view.js";
import { chip, code } from "../parts/widgets.js";

// Those that can hold no script.
const IMAGE_TYPES = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const KILOBYTES_PER_BASE64_CHARACTER = 0.00075;

/** It is a component so that typing in the form does not lay out a large result again. */
export const TrialResult = component((/** @type {Api.TrialResult} */ { worker }) => {
  const where = live.members.find((member) => member.id === worker)?.title ?? worker;
  return ({ outcome, subject, policy, ms, result, error, resultStart }) => {
    const facts = [
      subject && `as ${subject}`,
      policy && `policy ${policy}`,
      `on ${where}`,
      ms && duration(ms),
    ];
    const content = result && JSON.parse(result).content;
    return [
      h(
        "p",
        chip(outcome, outcome === "ok" ? "ok" : "bad"),
        " ",
        h("span.muted", facts.filter(Boolean).join(" · ")),
      ),
      error && h(`p.callout.${resultStart ? "warn" : "bad"}`, { role: "alert" }, error),
      resultStart && code(`${pretty(resultStart)}…`),
      Array.isArray(content) && content.map(part),
      result && h("details", h("summary", "The whole result"), code(pretty(result))),
    ];
  };
});

/** @param {Json} block */
function part(block) {
  const { type, text, mimeType, blob, data = blob, uri } = { ...block?.resource, ...block };
  if (typeof text === "string") return code(/^\s*[[{]/.test(text) && isJson(text) ? pretty(text) : text);
  if (type === "image" && IMAGE_TYPES.includes(mimeType)) {
    return h("img.result", { src: `data:${mimeType};base64,${data}`, alt: "The image in the result" });
  }
  // The link has a type that no browser displays, whatever the backend says of its content.
  const download = { href: `data:application/octet-stream;base64,${data}`, download: "result" };
  return h(
    "p.muted",
    [type, mimeType, uri].filter(Boolean).join(" · "),
    typeof data === "string" && [
      " ",
      h("a", download, `Download ${number(Math.ceil(data.length * KILOBYTES_PER_BASE64_CHARACTER))} KB`),
    ],
  );
}
