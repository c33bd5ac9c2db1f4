// A hit of a search, with its score, its reasons and its chain.

import { h } from "../lib/view.js";
import { MEANINGS } from "./meanings.js";
import { chip, toolLink } from "./widgets.js";

const FEATURES_SHOWN = 8;
/** @type {Record<string, string | undefined>} */
const VERBS = { creates: "creates", finds: "looks up", precedes: "supplies" };

/** @type {(kind: string, argument: string) => string} */
export const supplied = (kind, argument) => (argument ? `${VERBS[kind] ?? kind} ${argument}` : "runs first");

/** @type {(start: number, share: number, kind?: "for" | "against") => View} */
function meter(start, share, kind = "for") {
  const [x, width] = [start, share].map((value) => `${(100 * value).toFixed(1)}%`);
  return h("svg.meter", { "aria-hidden": "true" }, h(`rect.${kind}`, { x, width, height: "100%" }));
}

/** @param {[string, number][]} features */
export function weights(features) {
  const strongest = features.toSorted(([, a], [, b]) => Math.abs(b) - Math.abs(a)).slice(0, FEATURES_SHOWN);
  const rows = strongest.map(([name, weight]) => {
    const share = Math.abs(weight / (strongest[0][1] || 1)) / 2;
    return [
      h("span", { title: name }, MEANINGS[name] ?? name.replaceAll("_", " ")),
      weight < 0 ? meter(0.5 - share, share, "against") : meter(0.5, share),
      h("span.figure", weight.toFixed(2)),
    ];
  });
  return h("div.features", rows);
}

/** @param {Api.Step} step */
const stepBox = ({ name, kind, supplies, alternative }) =>
  h(
    "li",
    toolLink(name),
    h("span.muted", supplied(kind, supplies), alternative && [", or ", toolLink(alternative)]),
  );

/** @param {Api.Explanation} explanation */
const reasons = ({ terms, features }) =>
  h(
    "details",
    h("summary.muted", terms.length ? `Why: shares ${terms.join(", ")}` : "Why"),
    weights(Object.entries(features)),
  );

/** @param {Api.Hit[]} hits */
export function hitList(hits) {
  const best = Math.max(...hits.map((hit) => hit.score)) || 1;
  const rows = hits.map(({ name, score, description, requires, explanation }) =>
    h(
      "li",
      { key: name },
      h(
        "div.grow",
        h(
          "p",
          h("strong", toolLink(name)),
          " ",
          explanation?.exactName && chip("exact name", "ok"),
          !explanation && chip("prerequisite"),
        ),
        h("p", { dir: "auto" }, description),
        requires.length > 0 &&
          h(
            "ol.chain",
            { "aria-label": "Calling order" },
            requires.map(stepBox),
            h("li.goal", h("span.mono", name)),
          ),
        explanation && reasons(explanation),
      ),
      explanation &&
        h(
          "div.score",
          h("span", score < 0.001 ? score.toExponential(0) : score.toFixed(3)),
          meter(0, score / best),
        ),
    ),
  );
  return h("ol.hits", rows);
}
