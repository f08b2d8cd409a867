// One partition's replicas, on one axis of offsets.

import { latest } from "../core/api.js";
import { broker, offlineText, partitionOf, partitionsOf, topicNames } from "../core/cluster.js";
import { h } from "../core/dom.js";
import { list } from "../core/format.js";
import { mayBreak, state } from "../core/state.js";
import { focusOn } from "../core/stream.js";
import { t } from "../core/words.js";
import { foreign, hint, panel, select } from "../widgets/basics.js";
import { selectable } from "./inspector.js";

const COLUMNS = 12;
const COLOURS = 5;
const GROUPS_SHOWN = 2;
const UNSEEN = { records: [], discarded: [] };

export function replicas() {
  const partition = partitionOf(state.focus);
  if (!partition) {
    const advice = hint(mayBreak() ? t("live.no_topic_demo") : t("live.no_topic"));
    return panel(t("live.partition"), { class: "replicas" }, advice);
  }
  const views = partition.replicas.map((id) => state.replicas[id] ?? UNSEEN);
  const last = Math.max(
    0,
    ...views.flatMap((view) => [view.log_end ?? 0, view.discarded.at(-1)?.offset + 1 || 0]),
  );
  const first = Math.max(0, last - COLUMNS);
  const axis = Array.from({ length: COLUMNS }, (_, index) => first + index);
  const leader = state.replicas[partition.leader];
  return panel(
    t("live.partition"),
    { class: "replicas", tools: chooser() },
    h(
      "p.summary",
      h("span", t("live.assigned"), " ", h("b", list(partition.replicas))),
      h("span", "ISR ", h("b", list(partition.isr))),
      partition.leader === null
        ? h("b.offline", offlineText(partition))
        : h("span", t("field.leader_epoch"), " ", h("b", partition.epoch)),
    ),
    h(
      ".scroller",
      h(
        ".logs",
        { style: `--columns: ${COLUMNS}` },
        h(".strip.axis", h("span", "offset"), axis.map(tick), h("span", "LEO")),
        partition.replicas.map((id, index) => strip(broker(id), views[index], partition, axis)),
        marker("watermark", leader?.high_watermark, first, `HW ${leader?.high_watermark}`),
        groupMarkers(first),
      ),
    ),
    legend(),
  );
}

function chooser() {
  const { topic, partition } = state.focus;
  const onTopic = (event) => focusOn({ topic: event.target.value, partition: 0 });
  const onPartition = (event) => {
    const chosen = { topic, partition: Number(event.target.value) };
    if (partitionOf(chosen)) focusOn(chosen);
  };
  const max = Object.keys(partitionsOf(topic)).length - 1;
  const number = { type: "number", min: 0, max, value: partition, "data-choice": partition };
  return h(
    ".tools",
    select(t("field.topic"), topicNames(), topic, { onchange: onTopic }),
    h("input", { ...number, "aria-label": t("field.partition"), oninput: onPartition }),
  );
}

/** Long offsets would run into each other, so only some of them are written. */
function tick(offset) {
  const every = Math.ceil(String(offset).length / 2.5);
  return h("span", offset % every === 0 && offset);
}

function strip(host, view, partition, axis) {
  const [tone, role] = roleOf(host, view, partition);
  const cut = view.discarded.filter((record) => axis.includes(record.offset));
  return [
    h(
      ".strip",
      { class: host.isSilent && "silent" },
      h(".holder", { class: tone }, h("b", host.id), h("span", role, h("small", host.heard))),
      axis.map((offset) => cell(host.id, view, offset)),
      h("b.end", view.log_end ?? "?"),
      view.log_end <= axis[0] &&
        axis[0] > 0 &&
        h("span.far", `← ${t("live.behind", { count: axis.at(-1) + 1 - view.log_end })}`),
    ),
    h(
      ".strip.discards",
      cut.length > 0 && h("span", t("live.truncated")),
      cut.map((record) =>
        recordCell(host.id, record, "discarded", `grid-column: ${record.offset - axis[0] + 2}`),
      ),
    ),
  ];
}

/** ZooKeeper's word on a replica, or the broker's own where that differs. */
function roleOf(host, view, { leader, isr }) {
  if (host.id === leader) return ["leads", t("role.leader")];
  if (view.leads && !host.isSilent) return ["pretends", t("role.pretender")];
  return isr.includes(host.id) ? ["follows", t("role.in_sync")] : ["lags", t("role.out_of_sync")];
}

function cell(id, view, offset) {
  const record = view.records.find((it) => it.offset === offset);
  if (record) return recordCell(id, record, offset >= view.high_watermark && "uncommitted");
  if (!(offset < view.log_end)) return h("span.cell.empty");
  const isGone = offset < view.read_until;
  return isGone ? h("span.cell.gone", { title: t("live.deleted") }, "·") : h("span.cell.unread");
}

/** A cell has room for a very short value, or for the end of `name=value`. */
function recordCell(id, record, kind, style) {
  const text = record.value?.hex ? "" : (record.value?.text ?? "∅");
  const label =
    { commit: "✓", abort: "✕" }[record.marker] ?? text.match(/^.{0,3}$|(?<==).{1,3}$/)?.[0];
  const colour = `epoch-${Math.max(0, record.epoch) % COLOURS}`;
  const properties = selectable({ record, holder: id, ...state.focus }, colour, kind);
  const name = t("inspector.record", record);
  return h(
    "button.cell",
    { ...properties, style, "aria-label": name, "data-epoch": record.epoch },
    label,
  );
}

function marker(kind, offset, first, label) {
  if (offset === undefined) return null;
  const column = Math.min(COLUMNS, Math.max(0, offset - first));
  const side = column > COLUMNS / 2 ? "leftward" : "rightward";
  return h(
    ".marker",
    { class: [kind, side, offset < first && "beyond"], style: `--column: ${column}` },
    h("span", offset < first && "← ", label),
  );
}

function groupMarkers(first) {
  const { topic, partition } = state.focus;
  const hasGroups = state.groups.list.length > 0;
  const groups = (hasGroups && latest("topic", { topic }).data?.groups) || [];
  const here = groups.filter((group) => partition in group.committed).slice(0, GROUPS_SHOWN);
  const label = ({ name, committed }) => [foreign(name), ` ${committed[partition]}`];
  return here.map((group) => marker("group", group.committed[partition], first, label(group)));
}

function legend() {
  const records = Object.values(state.replicas).flatMap((view) => view.records.slice(-COLUMNS));
  const epochs = [...new Set(records.map((record) => record.epoch))].sort((a, b) => a - b);
  const key = (kinds, text) => h("span", h("i.cell", { class: kinds }), text);
  return h(
    "p.legend",
    epochs.slice(-3).map((epoch) => key(`epoch-${Math.max(0, epoch) % COLOURS}`, `epoch ${epoch}`)),
    key("uncommitted", t("live.uncommitted")),
    key("discarded", t("live.truncated")),
  );
}
