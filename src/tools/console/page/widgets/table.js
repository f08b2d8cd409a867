// A table that draws one page of its rows, however many there are.

import { h } from "../core/dom.js";
import { count } from "../core/format.js";
import { redraw } from "../core/state.js";
import { t } from "../core/words.js";
import { button, hint } from "./basics.js";

const PAGE = 100;
const pages = new Map();

/** Each column is `[title, row => cell, class]`. `name` keeps the reader's page between draws. */
export function table(name, rows, columns, { empty, rowClass } = {}) {
  if (!rows.length) return hint(empty ?? t("table.empty"));
  const last = Math.ceil(rows.length / PAGE) - 1;
  const page = Math.min(pages.get(name) ?? 0, last);
  const shown = columns.filter(Boolean);
  const line = (row) => {
    const cells = shown.map(([, cell, kind]) => h("td", { class: kind }, cell(row)));
    return h("tr", { class: rowClass?.(row) }, cells);
  };
  const head = h(
    "tr",
    shown.map(([title, , kind]) => h("th", { class: kind }, title)),
  );
  const body = rows.slice(page * PAGE, (page + 1) * PAGE).map(line);
  return [
    last > 0 && pager(name, page, last, rows.length),
    h(".scroller", h("table", h("thead", head), h("tbody", body))),
  ];
}

function pager(name, page, last, total) {
  const turn = (to) => () => {
    pages.set(name, to);
    redraw();
  };
  const [from, to] = [page * PAGE + 1, Math.min(total, (page + 1) * PAGE)].map(count);
  return h(
    ".pager",
    t("table.range", { from, to, total: count(total) }),
    button(t("table.previous"), turn(page - 1), { disabled: page === 0 }),
    button(t("table.next"), turn(page + 1), { disabled: page === last }),
  );
}
