// Every element is made here. A string becomes a text node, so no name is ever read as markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Text that is the same is left alone, and so stays selected. */
export function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export const counted = (count, one, many = `${one}s`) => `${count} ${count === 1 ? one : many}`;
