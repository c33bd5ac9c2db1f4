// Every tool, or those that one caller sees.

import { remember } from "../lib/routes.js";
import { component, h } from "../lib/view.js";
import { backendPicker, knownSubjects, SearchBox, SubjectPicker } from "../parts/pickers.js";
import { toolList } from "../parts/tool-list.js";
import { heading, toolLink } from "../parts/widgets.js";

const FILTER_LABEL = "Filter by words, a path, or a pattern such as shop__get*";

export const CatalogPage = component((/** @type {Query} */ query) => {
  const subjects = knownSubjects();
  const request = () => ({ filter: query.filter, backend: query.backend, subject: query.as });
  const tools = toolList("ListTools", request, toolLink);
  /** @type {(key: string) => (value: string) => void} */
  const narrow = (key) => (value) => remember({ [key]: value, skip: "" });
  return () => [
    heading("Catalog"),
    h(
      "div.toolbar",
      SearchBox({ label: FILTER_LABEL, value: query.filter, onChange: narrow("filter") }),
      backendPicker(query.backend, narrow("backend")),
      SubjectPicker({
        label: "Seen by",
        value: query.as,
        subjects: subjects.value,
        extra: [["", "no filter"]],
        onChange: narrow("as"),
      }),
    ),
    tools.draw(),
  ];
});
