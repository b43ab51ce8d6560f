// Builds elements. Strings only ever become text or attribute values, never markup.

export const byId = (id) => document.getElementById(id);

export const html = (tag, ...rest) => filled(document.createElement(tag), ...rest);
export const svg = (tag, ...rest) => filled(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);

function filled(element, attributes, ...children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.filter(Boolean));
  return element;
}

// Replaces only what differs, so that selected text, focus and a click in progress outlast a refresh.
export function show(parent, children) {
  const wanted = children.filter(Boolean).map((child) => (child instanceof Node ? child : new Text(child)));
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((child, index) => {
    const shown = parent.childNodes[index];
    if (!shown) parent.append(child);
    else if (shown.cloneNode().isEqualNode(child.cloneNode())) show(shown, [...child.childNodes]);
    else shown.replaceWith(child);
  });
}
