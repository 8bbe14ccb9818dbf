// Builds the page's elements. A string only ever becomes a text node, so nothing can be read as HTML.

const MATHML = "http://www.w3.org/1998/Math/MathML";

export const byId = (id) => document.getElementById(id);

/** Children may be nodes, strings or lists. Those that are null, undefined, false or empty are left out. */
export function el(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Builds one of the server's trees, in which an element is `[tag, attributes, ...children]`. */
export function fromTree(node, isInMaths = false) {
  if (typeof node === "string") return node;
  const [tag, attributes, ...children] = node;
  const isMaths = isInMaths || tag === "math";
  const element = isMaths ? document.createElementNS(MATHML, tag) : document.createElement(tag);
  return filled(element, attributes, children.map((child) => fromTree(child, isMaths)));
}

export const badge = (word) => el("span", { class: `badge ${word}` }, word);

export function button(action, label, attributes = {}) {
  return el("button", { type: "button", class: "quiet", "data-action": action, ...attributes }, label);
}

/**
 * Makes the parent's children look like `children`, by changing those that it has. So focus, a selection and a click
 * that has begun all survive. One with another `data-key` is replaced, and one with `data-keep` is left as it is.
 */
export function update(parent, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const old = [...parent.childNodes];
  wanted.forEach((child, index) => (old[index] ? morph(old[index], child) : parent.append(child)));
  for (const child of old.slice(wanted.length)) child.remove();
}

/** Shows the children in an element, or with none hides it. */
export function say(element, ...children) {
  update(element, children);
  element.hidden = !element.firstChild;
}

function morph(old, fresh) {
  if (old === fresh || old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || old.dataset?.key !== fresh.dataset?.key) return old.replaceWith(fresh);
  if (old instanceof Text) {
    if (fresh.data.startsWith(old.data)) old.appendData(fresh.data.slice(old.length));
    else old.data = fresh.data;
  } else if (!old.hasAttribute("data-keep")) {
    // A <details> stays as the reader left it, until the page has a new reason to open or close it.
    if (old.dataset.open === fresh.dataset.open) fresh.toggleAttribute("open", old.hasAttribute("open"));
    for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    update(old, [...fresh.childNodes]);
  }
}

/** A <details> that is open or not as `isOpen` changes, and otherwise as the reader likes. */
export function details(isOpen, attributes, ...children) {
  return el("details", { ...attributes, "data-open": isOpen, ...(isOpen && { open: "" }) }, children);
}

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of present(children)) element.append(child);
  return element;
}

function present(children) {
  return children.flat(Infinity).filter((child) => child || child === 0);
}
