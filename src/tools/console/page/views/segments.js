// A replica's files, and one search through them: segment, index entry, scan.

import { latest } from "../core/api.js";
import { partitionName, partitionOf } from "../core/cluster.js";
import { h } from "../core/dom.js";
import { bytes, count } from "../core/format.js";
import { go, link } from "../core/state.js";
import { rich, t } from "../core/words.js";
import { form, heading, hint, labelled, meter, panel, problem, select } from "../widgets/basics.js";
import { command } from "../widgets/command.js";
import { table } from "../widgets/table.js";

const MAX_AGE = 2000;
const ENTRIES_SHOWN = 11;

export const fileOf = (base, extension) => `${String(base).padStart(20, "0")}.${extension}`;

/** So many rows, with the chosen one in their middle if it can be. */
export function near(rows, chosen, length) {
  const first = Math.min(rows.indexOf(chosen) - Math.floor(length / 2), rows.length - length);
  return rows.slice(Math.max(0, first)).slice(0, length);
}

export const indexColumns = ({ base }) => [
  [t("segments.relative"), ([offset]) => count(offset - base), "number"],
  ["Offset", ([offset]) => count(offset), "number"],
  [t("segments.position"), ([, position]) => count(position), "number"],
];

export const scanColumns = () => [
  [t("segments.position"), (batch) => count(batch.position), "number"],
  [
    "Offset",
    ({ first, last }) => (first === last ? count(first) : `${count(first)}–${count(last)}`),
    "number",
  ],
  [t("field.size"), (batch) => bytes(batch.bytes), "number"],
];

export function segments({ topic, partition, broker, offset }) {
  const state = partitionOf({ topic, partition });
  if (!state) return hint(t("topics.missing"));
  const place = { topic, partition, broker: broker ?? state.leader ?? state.replicas[0] };
  const { data, error } = latest("topic/segments", { ...place, offset }, MAX_AGE);
  const search = form(
    (values) => go("segments", { ...place, ...values }),
    { class: "tools", "data-key": `${offset}` },
    labelled("Broker", select("Broker", state.replicas, place.broker, { name: "broker" })),
    labelled("Offset", h("input", { type: "number", name: "offset", min: 0, value: offset })),
    h("button.primary", t("segments.look_up")),
  );
  const title = [
    h("a", { href: link("topic", { topic }) }, partitionName(place)),
    " · ",
    t("topic.segments"),
  ];
  const dump =
    data?.lookup && data.directory && `${data.directory}/${fileOf(data.lookup.base, "index")}`;
  return [
    heading(title, search),
    problem(error),
    data && h(".columns.steps", files(place, data), index(data.lookup, offset), scan(data.lookup)),
    dump && command("dump-log", { files: dump }),
  ];
}

const step = (number, title, ...content) => panel([h("b.step", number), title], {}, content);

function files(place, { segments, lookup }) {
  const largest = segments.reduce((most, it) => Math.max(most, it.bytes), 0);
  const name = ({ base }) =>
    h("a", { href: link("segments", { ...place, offset: base }) }, h("code", fileOf(base, "log")));
  const columns = [
    [t("segments.file"), name],
    [t("field.size"), (it) => meter(it.bytes / largest, bytes(it.bytes))],
  ];
  const rowClass = ({ base }) => base === lookup?.base && "found";
  return step(
    1,
    t("segments.choose"),
    hint(t("segments.choose_hint")),
    table("segments", segments, columns, { rowClass }),
  );
}

function index(lookup, offset) {
  if (!lookup)
    return step(2, t("segments.index"), hint(offset ? t("segments.before") : t("segments.advice")));
  const found = lookup.index.find(([offset]) => offset === lookup.entry?.[0]);
  const options = { empty: t("segments.no_entries"), rowClass: (it) => it === found && "found" };
  const explanation = hint(
    rich("segments.index_hint", { count: count(lookup.index_entries), offset }),
  );
  const entries = table(
    "index",
    near(lookup.index, found, ENTRIES_SHOWN),
    indexColumns(lookup),
    options,
  );
  return step(2, t("segments.index"), explanation, entries);
}

function scan(lookup) {
  if (!lookup) return step(3, t("segments.scan"));
  const rowClass = (batch) => lookup.found && batch === lookup.scanned.at(-1) && "found";
  const explanation = hint(lookup.found ? t("segments.scan_hint") : t("segments.past_end"));
  return step(
    3,
    t("segments.scan"),
    explanation,
    table("scan", lookup.scanned, scanColumns(), { rowClass }),
  );
}
