// Measures a page, and lists the text that is cut off, spills out of its box, or lies on other text.

(() => {
  const SLACK = 1.5;
  /** Text must stay inside the nearest of these. */
  const BOXES = "button, .button, .pill, .panel, .figure, td, .top";
  /** What is meant to be scrolled sideways: the timeline, and the tables of the other views. */
  const WIDE = ".timeline .scroller, main:not(.view-live) .scroller";
  /** On a projector these must be whole, because nobody in the room can scroll them. */
  const WHOLE =
    "main.view-live, .cluster .scroller, .picture:not(.sequence) .scroller, .timeline .scroller";

  const faults = new Set();
  const name = (it) => `${it.localName}.${[...it.classList].join(".")}`;
  const tell = (node) => `${name(node.parentElement)} "${node.data.trim().slice(0, 30)}"`;
  const cut = (a, b) => ({
    left: Math.max(a.left, b.left),
    right: Math.min(a.right, b.right),
    top: Math.max(a.top, b.top),
    bottom: Math.min(a.bottom, b.bottom),
  });
  const hasArea = (it) => it.right - it.left > SLACK && it.bottom - it.top > SLACK;
  const spills = (inner, outer) =>
    Math.max(
      outer.left - inner.left,
      inner.right - outer.right,
      outer.top - inner.top,
      inner.bottom - outer.bottom,
    ) > SLACK;

  /** The part of a rectangle that can be seen, after any scrolling and any "…". */
  function visible(rect, node, complain) {
    const element = node.parentElement;
    let [seen, isBoxed] = [rect, false];
    for (let it = element; it !== document.body && hasArea(seen); it = it.parentElement) {
      const [style, box] = [getComputedStyle(it), it.getBoundingClientRect()];
      const mayHide = style.overflowX === "auto" || style.textOverflow === "ellipsis";
      const mustHold = style.overflowX === "hidden" || (!isBoxed && it.matches(BOXES));
      if (mustHold && !mayHide && spills(seen, box)) complain(it);
      isBoxed ||= it.matches(BOXES);
      if (style.overflowX !== "visible") seen = cut(seen, box);
    }
    // Events scroll away under the names of their lanes.
    const label = (node.closest ? node : element)
      .closest(".chip")
      ?.parentElement.firstChild.getBoundingClientRect();
    if (label) return { ...seen, left: Math.max(seen.left, label.right) };
    // A step's text scrolls away under its title.
    const title = element.closest(".lesson .scroller")?.querySelector("h3:only-of-type");
    if (!title || title.contains(node)) return seen;
    return { ...seen, top: Math.max(seen.top, title.getBoundingClientRect().bottom) };
  }

  const texts = [];
  const walker = document.createTreeWalker(document.querySelector("#app"), NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const [node, range] = [walker.currentNode, document.createRange()];
    if (!node.data.trim() || node.parentElement.closest("option, .notices")) continue;
    range.selectNodeContents(node);
    for (const { left, right, top, bottom, height } of range.getClientRects()) {
      // A line's box is taller than its letters.
      const ink = { left, right, top: top + height / 4, bottom: bottom - height / 5 };
      const complain = (box) => faults.add(`${tell(node)} does not fit ${name(box)}`);
      texts.push({ what: tell(node), node, rect: visible(ink, node, complain) });
    }
  }
  const controls = [...document.querySelectorAll("#app :is(button, .button, select, input)")];
  const boxes = controls.map((node) => {
    const complain = (box) => faults.add(`${name(node)} does not fit ${name(box)}`);
    const rect = visible(node.getBoundingClientRect(), node, complain);
    return { what: name(node), node, rect };
  });
  const all = [...texts, ...boxes].filter(({ rect }) => hasArea(rect));
  all.forEach((a, index) => {
    for (const b of all.slice(index + 1)) {
      const isRelated = a.node.contains(b.node) || b.node.contains(a.node);
      if (!isRelated && hasArea(cut(a.rect, b.rect))) faults.add(`${a.what} lies on ${b.what}`);
    }
  });

  for (const it of document.querySelectorAll("html, #app *")) {
    if (it.localName !== "html" && getComputedStyle(it).overflowX !== "auto") continue;
    const [across, down] = [it.scrollWidth - it.clientWidth, it.scrollHeight - it.clientHeight];
    const where = `${name(it)} in ${name(it.parentElement ?? it)}`;
    if (across > SLACK && !it.matches(WIDE)) faults.add(`${where} is ${across} px too narrow`);
    if (down > SLACK && it.matches(WHOLE)) faults.add(`${where} is ${down} px too low`);
  }
  return [...faults];
})();
