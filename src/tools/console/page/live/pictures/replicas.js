// The replicas of one or several partitions, each partition's on one axis of offsets.

import { broker, offlineText, partitionName, partitionOf, topicNames } from "../../core/cluster.js";
import { h } from "../../core/dom.js";
import { list } from "../../core/format.js";
import { focusOn, isRecorded, mayAsk, partitionIds } from "../../core/picture.js";
import { isRewound, mayBreak, own, state } from "../../core/state.js";
import { t } from "../../core/words.js";
import { foreign, hint, select } from "../../widgets/basics.js";
import { selectable } from "../inspector.js";

const COLOURS = 5;
const PHONE = matchMedia("(width < 600px)");

const colourOf = (epoch) => `epoch-${Math.max(0, epoch) % COLOURS}`;

export function replicas({ topic, partitions, around }) {
  const ids = partitions.map((partition) => ({ topic, partition })).filter(partitionOf);
  if (!ids.length) return hint(mayBreak() ? t("live.no_topic_demo") : t("live.no_topic"));
  const logs = ids.map((id) => logOf(id, around));
  if (!mayAsk() && !logs.some((log) => log.commits)) {
    return hint(isRewound() ? t("player.not_recorded") : t("live.not_shown"));
  }
  const isSeveral = logs.length > 1;
  return [
    h(
      ".scroller",
      { class: isSeveral && "several" },
      logs.map((log) => [summary(log, isSeveral), strips(log, around, isSeveral)]),
    ),
    legend(logs),
  ];
}

/** One partition's recorded parts, and the offsets that are drawn of it. */
function logOf(id, around) {
  const key = `${partitionName(id)}${typeof around === "number" ? `@${around}` : ""}`;
  const partition = partitionOf(id);
  const views = partition.replicas.map((holder) => {
    const { view, log_end, discarded = [] } = own(state.replica, `${key}/${holder}`) ?? {};
    return { holder, log_end, records: [], discarded, ...view };
  });
  const columns = PHONE.matches ? 8 : 12;
  const ends = views.flatMap((it) => [it.log_end ?? 0, it.discarded.at(-1)?.offset + 1 || 0]);
  const end = Math.min(Math.max(0, ...ends), (around ?? Number.POSITIVE_INFINITY) + columns / 2);
  const axis = Array.from({ length: columns }, (_, index) => Math.max(0, end - columns) + index);
  const leader = views.find((it) => it.holder === partition.leader);
  return { id, partition, views, axis, leader, commits: own(state.commits, key) };
}

function summary({ id, partition, leader }, isSeveral) {
  const fact = (name, value) => h("span", name, " ", h("b", value));
  return h(
    "p.summary",
    !state.picture.isFree && h("b.name", partitionName(id)),
    !isSeveral && fact(t("live.assigned"), list(partition.replicas)),
    fact("ISR", list(partition.isr)),
    partition.leader === null
      ? h("b.offline", offlineText(partition))
      : fact(t("field.leader_epoch"), partition.epoch),
    isSeveral && leader?.high_watermark !== undefined && fact("HW", leader.high_watermark),
  );
}

function strips(log, around, isSeveral) {
  const { views, axis, leader, commits = [] } = log;
  const watermark = leader?.high_watermark;
  const markers = isSeveral
    ? []
    : [
        marker("watermark", watermark, axis, `HW ${watermark}`),
        ...commits.map(([name, at]) => marker("group", at, axis, [foreign(name), ` ${at}`])),
      ];
  const rows = views.flatMap((view) => strip(log, view));
  const extra = [...rows, ...markers].filter(Boolean).length - views.length;
  return h(
    ".logs",
    { style: `--columns: ${axis.length}; --rows: ${views.length}; --extra: ${extra}` },
    h(
      ".strip.axis",
      h("span", "offset"),
      axis.map((offset) => tick(offset, axis, around)),
      h("span", "LEO"),
    ),
    rows,
    markers,
  );
}

/** Lists the partitions that can be shown: any that the console will poll, or those recorded. */
export function chooser() {
  if (!state.focus) return null;
  const { topic, partition } = state.focus;
  const choices = (name) => partitionIds(name).filter((id) => mayAsk() || isRecorded(id));
  const topics = topicNames().filter((name) => name === topic || mayAsk() || choices(name).length);
  const onTopic = ({ target }) => focusOn(choices(target.value)[0]);
  const onPartition = ({ target }) => {
    const chosen = choices(topic).find((id) => id.partition === Number(target.value));
    if (chosen) focusOn(chosen);
  };
  const max = partitionIds(topic).length - 1;
  const number = { type: "number", min: 0, max, value: partition, "data-choice": partition };
  return h(
    ".tools",
    select(t("field.topic"), topics, topic, { onchange: onTopic }),
    h("input", { ...number, "aria-label": t("field.partition"), oninput: onPartition }),
  );
}

/** Long offsets would run into each other, so only some of them are written. */
function tick(offset, axis, around) {
  const digits = String(axis.at(-1)).length;
  const every = Math.ceil(digits / 2.4);
  // A long number on the first or last column would reach the label beside it.
  const isClear = digits < 3 || (offset > axis[0] && offset < axis.at(-1));
  const isWritten = isClear && (offset - (around ?? 0)) % every === 0;
  return h("span", { class: offset === around && "sought" }, isWritten && offset);
}

function strip({ id, partition, axis }, view) {
  const host = broker(view.holder);
  const [tone, role] = roleOf(host, view, partition);
  const cut = view.discarded.filter((record) => axis.includes(record.offset));
  const end = Math.max(...axis);
  const struck = (record) =>
    recordCell(id, view, record, "discarded", `grid-column: ${record.offset - axis[0] + 2}`);
  return [
    h(
      ".strip.held",
      { class: host.isSilent && "silent" },
      h(".holder", { class: tone }, h("b", host.id), h("span", role, h("small", host.heard))),
      axis.map((offset) => cell(id, view, offset)),
      h("b.end", view.log_end ?? "?"),
      view.log_end <= axis[0] &&
        axis[0] > 0 &&
        h("span.far", `← ${t("live.behind", { count: end + 1 - view.log_end })}`),
    ),
    cut.length > 0 && h(".strip.discards", h("span", t("live.truncated")), cut.map(struck)),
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
  if (record) return recordCell(id, view, record, offset >= view.high_watermark && "uncommitted");
  if (!(offset < view.log_end)) return h("span.cell.empty");
  // A Java broker gives the records above its high watermark to its followers alone.
  if (offset >= Math.max(view.high_watermark, view.read_until)) return h("span.cell.uncommitted");
  const isGone = offset < view.read_until;
  return isGone ? h("span.cell.gone", { title: t("live.deleted") }, "·") : h("span.cell.unread");
}

/** A cell has room for a very short value, or for the end of `name=value`. */
function recordCell(id, { holder }, record, kind, style) {
  const text = record.value?.hex ? "" : (record.value?.text ?? "∅");
  const label =
    { commit: "✓", abort: "✕" }[record.marker] ?? text.match(/^.{0,3}$|(?<==).{1,3}$/)?.[0] ?? "";
  const properties = selectable({ record, holder, ...id }, colourOf(record.epoch), kind);
  const name = t("inspector.record", record);
  // Wide letters and Chinese characters take about twice the room of a digit.
  const width = label.length + (label.match(/[^\x20-\x7e]|[A-Zmw@%]/g)?.length ?? 0) / 2;
  return h(
    "button.cell",
    { ...properties, style, "aria-label": name, "data-epoch": record.epoch },
    label && h("span", { style: `--letters: ${width}` }, label),
  );
}

function marker(kind, offset, axis, label) {
  if (offset === undefined) return null;
  const [isBefore, isAfter] = [offset < axis[0], offset > axis.at(-1) + 1];
  const column = Math.min(axis.length, Math.max(0, offset - axis[0]));
  const side = column > axis.length / 2 ? "leftward" : "rightward";
  return h(
    ".marker",
    { class: [kind, side, (isBefore || isAfter) && "beyond"], style: `--column: ${column}` },
    h("span", isBefore && "← ", label, isAfter && " →"),
  );
}

function legend(logs) {
  const drawn = ({ views, axis }) =>
    views.flatMap((view) => view.records).filter((record) => axis.includes(record.offset));
  const epochs = [...new Set(logs.flatMap(drawn).map((record) => record.epoch))];
  const key = (kinds, text) => h("span", h("i.cell", { class: kinds }), text);
  const hasCuts = logs.some(({ views }) => views.some((view) => view.discarded.length));
  const mayBeJava = Object.values(state.layout.brokers).some((it) => !it.http);
  return h(
    "p.legend",
    epochs
      .sort((a, b) => a - b)
      .slice(-3)
      .map((epoch) => key(colourOf(epoch), `${t("field.leader_epoch")} ${epoch}`)),
    key("uncommitted", mayBeJava ? t("live.uncommitted_unread") : t("live.uncommitted")),
    hasCuts && key("discarded", t("live.truncated")),
  );
}
