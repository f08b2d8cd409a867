// Figures over time. A series is a list of `[time, value]`.

import { h } from "../core/dom.js";
import { clock, count } from "../core/format.js";
import { now } from "../core/state.js";

const SHORTEST_MS = 60_000;
const STALE_MS = 12_000;

const current = (series) => (now() - series.at(-1)?.[0] < STALE_MS ? series.at(-1)[1] : undefined);

/** Each line is `{ name, series }`. Lines differ in their dashes as well as their colours. */
export function chart(lines, format = count, { shortest = SHORTEST_MS, firstColour = 0 } = {}) {
  const points = lines.flatMap((line) => line.series);
  const end = now();
  const start = Math.min(end - shortest, ...points.map(([time]) => time));
  const top = ceiling(Math.max(0, ...points.map(([, value]) => value)));
  const drawn = lines.map(({ series }, index) =>
    line(series, start, end, top, firstColour + index),
  );
  const key = ({ name, series }, index) =>
    h(
      "span",
      { class: `line-${(firstColour + index) % 5}` },
      h("i"),
      name,
      h("b", format(current(series))),
    );
  return h(
    "figure.chart",
    h("figcaption", lines.map(key)),
    h(
      ".scale",
      [top, top / 2, 0].map((value) => h("span", format(value))),
    ),
    plot(drawn),
    h(
      ".times",
      [start, (start + end) / 2, end].map((time) => h("span", clock(time))),
    ),
  );
}

export function sparkline(series = []) {
  const top = Math.max(1, ...series.map(([, value]) => value));
  return h("span.sparkline", plot(line(series, now() - SHORTEST_MS, now(), top, 0)));
}

const plot = (content) =>
  h(
    "svg",
    { viewBox: "0 0 1000 100", preserveAspectRatio: "none", "aria-hidden": "true" },
    content,
  );

function line(series, start, end, top, index) {
  if (!series.length) return null;
  const x = (time) => ((1000 * (time - start)) / (end - start)).toFixed(1);
  const points = series.map(
    ([time, value]) => `${x(time)},${(99 - (97 * value) / top).toFixed(1)}`,
  );
  const floor = [series.at(-1), series[0]].map(([time]) => `${x(time)},100`);
  const style = `line-${index % 5}`;
  return [
    h("polygon", { class: style, points: [...points, ...floor].join(" ") }),
    h("polyline", { class: style, points: points.join(" ") }),
  ];
}

/** A round number at or above the value, whose half is whole. */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return power * [2, 4, 6, 8, 10].find((step) => step * power >= value);
}
