// A replica's files with what is not yet flushed, and one lookup through their indexes.

import { partitionName } from "../../core/cluster.js";
import { h } from "../../core/dom.js";
import { bytes, count, instant, sum } from "../../core/format.js";
import { t } from "../../core/words.js";
import { fileOf, indexColumns, near, scanColumns } from "../../views/segments.js";
import { hint } from "../../widgets/basics.js";
import { table } from "../../widgets/table.js";

const FILES_SHOWN = 8;
const FILES_BESIDE_LOOKUP = 4;
const ROWS_SHOWN = 4;

export function segments(picture, data) {
  const { broker, log_start, lookup } = data;
  // Until its next flush, a broker also counts the bytes of segments that it has deleted.
  const unflushed = Math.min(data.unflushed_bytes, sum(data.segments.map((it) => it.bytes)));
  const fact = (name, value, kind) => h("span", { class: kind }, name, " ", h("b", value));
  const isSought = (picture.time ?? picture.offset) !== null;
  return [
    h(
      "p.summary",
      h("b.name", partitionName(picture)),
      h("span", t("broker.named", { id: broker })),
      fact(t("field.log_start"), log_start),
      fact(t("picture.unflushed"), bytes(unflushed), unflushed > 0 && "unflushed"),
    ),
    h(
      ".scroller",
      files(data),
      lookup ? steps(picture, lookup) : isSought && hint(t("segments.before")),
    ),
  ];
}

function files({ segments, log_end, unflushed_bytes, lookup }) {
  const largest = Math.max(1, ...segments.map((it) => it.bytes));
  const found = segments.find((it) => it.base === lookup?.base);
  const shown = found ? near(segments, found, FILES_BESIDE_LOOKUP) : segments.slice(-FILES_SHOWN);
  const file = (segment) => {
    const later = segments.slice(segments.indexOf(segment) + 1);
    const last = (later[0]?.base ?? log_end) - 1;
    // The bytes that are not flushed are the log's last ones.
    const waiting = (unflushed_bytes ?? 0) - sum(later.map((it) => it.bytes));
    const unflushed = Math.max(0, Math.min(segment.bytes, waiting));
    const part = (kind, size) =>
      size > 0 && h("i", { class: kind, style: `width: ${((100 * size) / largest).toFixed(1)}%` });
    return h(
      "li",
      { class: segment === found && "found" },
      h("code", fileOf(segment.base, "log")),
      h("span", last < segment.base ? t("picture.empty") : `${segment.base}–${last}`),
      h("span", bytes(segment.bytes)),
      h(".bar", part("done", segment.bytes - unflushed), part("waiting", unflushed)),
    );
  };
  const hidden = segments.length - shown.length;
  return [h("ul.files", shown.map(file)), hidden > 0 && hint(t("znode.more", { count: hidden }))];
}

function steps({ offset, time }, lookup) {
  const entryOf = ({ index, entry }) => index.find(([key]) => key === entry?.[0]);
  const step = (title, rows, columns, chosen) => {
    const options = { empty: t("segments.no_entries"), rowClass: (it) => it === chosen && "found" };
    return h("div", h("h3", title), table(title, near(rows, chosen, ROWS_SHOWN), columns, options));
  };
  const hit = lookup.found ? lookup.scanned.at(-1) : undefined;
  const [index, scan] = [indexColumns(lookup), scanColumns()];
  const timeColumn = (get) => [t("field.time"), (row) => instant(get(row)).slice(3), "number"];
  const byTime = lookup.time;
  const timeIndex = [timeColumn(([at]) => at), ["Offset", ([, at]) => count(at), "number"]];
  const sought = byTime ? instant(time) : `offset ${offset}`;
  return [
    h("p.sought", t("picture.sought", { sought })),
    h(
      ".lookup",
      byTime && step(".timeindex", byTime.index, timeIndex, entryOf(byTime)),
      step(".index", lookup.index, byTime ? index.slice(1) : index, entryOf(lookup)),
      step(
        ".log",
        lookup.scanned,
        byTime ? [scan[1], timeColumn((it) => it.max_timestamp)] : scan,
        hit,
      ),
    ),
  ];
}
