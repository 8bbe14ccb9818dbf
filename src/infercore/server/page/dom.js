// Builds the page's elements. A string only ever becomes a text node, so nothing can be read as HTML.

export const byId = (id) => document.getElementById(id);

/** Children may be nodes, strings or lists. Those that are null, undefined, false or empty are left out. */
export function el(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export const badge = (word) => el("span", { class: `badge ${word}` }, word);

/** Makes `children` the parent's, but leaves alone those that are unchanged, so that focus and selection survive. */
export function update(parent, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  wanted.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

/** Shows the text in an element, or with none hides it. */
export function say(element, text) {
  update(element, text);
  element.hidden = !text;
}

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of present(children)) element.append(child);
  return element;
}

function present(children) {
  return children.flat(Infinity).filter((child) => child || child === 0);
}
