// The choice of whose view to take. Each page keeps it in its address.

import { api } from "./api.js";
import { h } from "./dom.js";
import { live } from "./live.js";

// The API's largest page. Any other identity can be typed.
const IDENTITIES_LISTED = 1000;
const OTHER = "other";

/** Gives `{element, value}`. `extra` maps further values, listed first, to their labels. */
export async function subjectPicker(signal, label, { wanted, extra = {}, onChange = () => {} }) {
  const { identities } = await api("ListIdentities", { pageSize: IDENTITIES_LISTED }, signal);
  const { isUser, subject: own } = live.profile;
  const known = [
    ...(isUser ? [own] : []),
    ...identities.map((identity) => `identity:${identity.name}`),
    ...new Set(identities.flatMap((identity) => identity.groups.map((group) => `group:${group}`))),
    "anonymous",
  ];
  const subjects = [...new Set(known)];
  const chosen = wanted ?? subjects[0];
  const isListed = subjects.includes(chosen) || Object.hasOwn(extra, chosen);
  const option = (value, text) =>
    h("option", { value, selected: value === (isListed ? chosen : OTHER) }, text);
  const select = h(
    "select",
    { "aria-label": label },
    Object.entries(extra).map(([value, text]) => option(value, text)),
    subjects.map((subject) => option(subject, subject)),
    option(OTHER, "Someone else…"),
  );
  const typed = h("input", {
    "aria-label": "Subject",
    placeholder: "jwt:ISSUER/SUB or group:NAME",
    value: isListed ? "" : chosen,
    hidden: isListed,
  });
  const picker = {
    element: h("div.picker", h("span.muted", label), select, typed),
    get value() {
      return select.value === OTHER ? typed.value.trim() : select.value;
    },
  };
  picker.element.onchange = () => {
    typed.hidden = select.value !== OTHER;
    onChange();
  };
  return picker;
}
