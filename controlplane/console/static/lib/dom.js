// Builds and updates elements. A string only ever becomes a text node or an attribute's value.

// Characters that a model reads and a person does not see, such as tag characters and direction overrides.
// Joiners, direction marks and soft hyphens belong to ordinary writing.
const UNSEEN = /(?![\t\n\r\u00ad\u200c-\u200f])(?:[\p{Cf}\p{Cc}]|[\u{e0100}-\u{e01ef}])/gu;
const SVG_TAGS = new Set(["svg", "path", "rect", "title"]);

const spelled = (character) => `⟨U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}⟩`;
const isShown = (value) => value !== null && value !== undefined && value !== false && value !== "";

/**
 * `h("a.chip.ok", {href}, "text", child)`. The attributes may be left out.
 * @returns {any} The kind of element follows from the selector.
 */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.setAttribute("class", classes.join(" ").trim());
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (isShown(value) || value === "") element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

export function fill(parent, ...children) {
  const content = document.createDocumentFragment();
  for (const child of children.flat(Infinity).filter(isShown)) {
    content.append(child instanceof Node ? child : String(child).replace(UNSEEN, spelled));
  }
  parent.replaceChildren(content);
  return parent;
}

/** Like `fill`, but keeps the nodes that it can, so that a live update leaves focus and selection alone. */
export function patch(parent, ...children) {
  patchChildren(parent, h("div", children));
}

function patchChildren(parent, wanted) {
  const present = [...parent.childNodes];
  for (const next of [...wanted.childNodes]) {
    const node = present.shift();
    if (!node) parent.append(next);
    else if (node.nodeName !== next.nodeName) node.replaceWith(next);
    else if (node instanceof Element) patchElement(node, next);
    else if (node.data !== next.data) node.data = next.data;
  }
  for (const node of present) node.remove();
}

function patchElement(element, next) {
  for (const name of element.getAttributeNames()) {
    if (name !== "open" && !next.hasAttribute(name)) element.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (element.getAttribute(name) !== value) element.setAttribute(name, value);
  }
  element.onclick = next.onclick;
  patchChildren(element, next);
}
