// Builds elements, and patches the page to match them. A string always becomes text, never markup.

const SVG = new Set(["svg", "polyline", "polygon"]);

/** `h("button.primary", { onclick }, "Go")`. The properties may be left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag || "div");
  const { class: more, ...properties } =
    children[0]?.constructor === Object ? children.shift() : {};
  element.classList.add(...[classes, more].flat().filter(Boolean));
  element.handlers = {};
  for (const [name, value] of Object.entries(properties)) {
    if (!isShown(value)) continue;
    if (name.startsWith("on")) element.handlers[name] = value;
    else if (name === "style") element.style.cssText = value;
    else element.setAttribute(name, value === true ? "" : value);
  }
  Object.assign(element, element.handlers);
  element.append(...children.flat(Number.POSITIVE_INFINITY).filter(isShown));
  return element;
}

const isShown = (value) => value !== null && value !== undefined && value !== false;

/**
 * Gives `parent` these children, keeping the nodes that it has where it can, and with them the
 * focus, the scrolling and what has been typed. A node whose `data-key` differs is replaced.
 */
export function patch(parent, children) {
  const wanted = children.filter(isShown);
  wanted.forEach((next, index) => {
    const now = parent.childNodes[index];
    if (!now) parent.append(next);
    else if (now.nodeName !== next.nodeName || now.dataset?.key !== next.dataset?.key) {
      now.replaceWith(next);
    } else if (!now.handlers) {
      if (now.data !== next.data) now.data = next.data;
    } else update(now, next);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function update(now, next) {
  const choiceChanged = now.dataset.choice !== next.dataset.choice;
  for (const name of now.getAttributeNames()) {
    if (!next.hasAttribute(name)) now.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (now.getAttribute(name) === value) continue;
    if (name === "style") now.style.cssText = value;
    else now.setAttribute(name, value);
  }
  for (const name of Object.keys(now.handlers)) now[name] = null;
  Object.assign(now, next.handlers, { handlers: next.handlers });
  patch(now, [...next.childNodes]);
  if (choiceChanged) now.value = next.dataset.choice;
}
