// The small pieces that every view is made of.

import { h } from "../core/dom.js";
import { bytes } from "../core/format.js";
import { t } from "../core/words.js";

export const button = (label, onclick, properties = {}) =>
  h("button", { type: "button", onclick, ...properties }, label);

export const pill = (tone, ...content) => h("span.pill", { class: tone }, content);

export const hint = (...content) => h("p.hint", content);

export const problem = (text) => (text ? h("p.problem", { role: "alert" }, text) : null);

/** Somebody else's text, which must not reorder or stretch what is around it. */
export const foreign = (text) => h("bdi.foreign", text);

export function panel(title, { tools, ...properties }, ...content) {
  return h("section.panel", properties, h("header", h("h2", title), tools), content);
}

export const heading = (title, ...tools) => h(".heading", h("h1", title), h(".tools", tools));

/** Pairs of a name and a value. A pair that is false is left out. */
export function fields(...pairs) {
  const rows = pairs.filter(Boolean).map(([name, value]) => [h("dt", name), h("dd", value ?? "–")]);
  return h("dl.fields", rows);
}

/** Large figures, each `[name, value, tone]`. */
export function figures(...items) {
  const figure = ([name, value, tone]) => h(".figure", { class: tone }, h("b", value), name);
  return h(".figures", items.map(figure));
}

export function meter(share, label) {
  const filled = h("i", { style: `width: ${Math.min(100, 100 * share || 0).toFixed(1)}%` });
  return h(".meter", label, h("span", filled));
}

/** `options` are values, or pairs of a value and its label. */
export function select(label, options, choice, properties = {}) {
  const option = (entry) => {
    const [value, text] = Array.isArray(entry) ? entry : [entry, entry];
    return h("option", { value, selected: String(value) === String(choice) }, text);
  };
  const all = { "aria-label": label, "data-choice": String(choice), ...properties };
  return h("select", all, options.map(option));
}

export const labelled = (label, control) => h("label.control", h("span", label), control);

export function form(submit, properties, ...content) {
  const onsubmit = (event) => {
    event.preventDefault();
    submit(Object.fromEntries(new FormData(event.target)));
  };
  return h("form", { onsubmit, ...properties }, content);
}

/** A key, a value or a header. */
export function payload(content) {
  if (!content) return h("span.absent", "null");
  const size = bytes(content.size);
  return [
    foreign(content.text),
    content.hex && pill("plain", t("payload.hex")),
    content.cut && pill("warn", t("payload.cut", { size })),
  ];
}
