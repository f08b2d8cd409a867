// One topic: its partitions, its traffic and its settings.

import { latest, notify, post } from "../core/api.js";
import { isOffline, offlineText, outOfSync, partitionsOf } from "../core/cluster.js";
import { h } from "../core/dom.js";
import { count, list } from "../core/format.js";
import { focusOn } from "../core/picture.js";
import { go, link, mayChange } from "../core/state.js";
import { rich, t } from "../core/words.js";
import {
  button,
  foreign,
  heading,
  hint,
  labelled,
  panel,
  pill,
  problem,
} from "../widgets/basics.js";
import { chart } from "../widgets/chart.js";
import { tool } from "../widgets/command.js";
import { ask } from "../widgets/dialog.js";
import { table } from "../widgets/table.js";
import { health } from "./topics.js";

const SETTINGS_MAX_AGE = 10_000;

export function topic({ topic }) {
  if (!partitionsOf(topic)) return hint(t("topics.missing"));
  const { data } = latest("topic", { topic });
  const rows = Object.entries(partitionsOf(topic)).map(([index, partition]) => {
    return { index, ...partition, ...data?.offsets[index] };
  });
  return [
    heading(
      [topic, " ", health(topic)],
      h("a.button", { href: link("messages", { topic }) }, t("tab.messages")),
      mayChange() && [
        button(t("topic.elect"), () => elect(topic)),
        button(t("topic.grow"), () => grow(topic, rows.length)),
        button(t("action.delete"), () => remove(topic), { class: "danger" }),
      ],
    ),
    h("section.panel", partitions(topic, rows), hint(t("topic.explanation"))),
    h(
      ".columns",
      panel(
        t("field.traffic"),
        {},
        chart([{ name: topic, series: data?.traffic ?? [] }]),
        tool("topics", { describe: true, topic }),
      ),
      panel(t("topic.settings"), { class: "settings" }, settings(topic)),
    ),
  ];
}

function partitions(topic, rows) {
  const leader = (row) =>
    isOffline(row)
      ? pill("bad", offlineText(row))
      : [
          h("b", row.leader),
          " ",
          row.leader !== row.replicas[0] && pill("plain", t("topic.not_preferred")),
        ];
  const outside = (row) => (outOfSync(row).length ? pill("warn", list(outOfSync(row))) : "–");
  const links = ({ index }) => [
    h(
      "a",
      { href: link("live"), onclick: () => focusOn({ topic, partition: Number(index) }) },
      t("tab.live"),
    ),
    h("a", { href: link("segments", { topic, partition: index }) }, t("topic.segments")),
  ];
  return table(`topic ${topic}`, rows, [
    [t("field.partition"), (row) => row.index],
    ["Leader", leader],
    [t("field.leader_epoch"), (row) => row.epoch],
    ["AR", (row) => list(row.replicas)],
    ["ISR", (row) => list(row.isr)],
    ["OSR", outside],
    [t("field.log_start"), (row) => count(row.extent?.log_start), "number"],
    ["HW", (row) => count(row.extent?.high_watermark), "number"],
    ["LEO", (row) => row.log_ends?.map(count).join(" · "), "number"],
    ["", links, "links"],
  ]);
}

function settings(topic) {
  const { data, error } = latest("topic/settings", { topic }, SETTINGS_MAX_AGE);
  if (!data) return problem(error);
  const edit = (setting) => button(t("action.change"), () => change(topic, setting));
  return table(
    `settings ${topic}`,
    data.toSorted((a, b) => b.own - a.own),
    [
      [t("field.name"), ({ name, own }) => (own ? h("b", name) : name)],
      [
        t("field.value"),
        ({ value, own }) => [foreign(value), own && pill("plain", t("topic.own"))],
      ],
      mayChange() && ["", edit, "links"],
    ],
  );
}

function change(topic, { name, value }) {
  const submit = ({ value }) =>
    post("topic/settings", { topic, name, value: value.trim() || null });
  const input = labelled(t("topic.new_value"), h("input", { name: "value", value }));
  ask({ title: name, action: t("action.change"), submit }, input);
}

function elect(topic) {
  const submit = () => post("topic/elect", { topic }).then(() => notify(t("topic.elected")));
  ask({ title: t("topic.elect"), action: t("action.elect"), submit }, hint(t("topic.elect_hint")));
}

function grow(topic, now) {
  const submit = ({ partitions }) => post("topic/grow", { topic, partitions: Number(partitions) });
  const input = h("input", {
    type: "number",
    name: "partitions",
    min: now + 1,
    value: now + 1,
    required: true,
  });
  ask(
    { title: t("topic.grow"), action: t("action.change"), submit },
    labelled(t("field.partitions"), input),
    hint(t("topic.grow_hint")),
  );
}

function remove(topic) {
  const submit = () => post("topic/delete", { topic }).then(() => go("topics"));
  const warning = h("p", rich("topic.delete_hint", { topic }));
  ask({ title: t("topic.delete"), action: t("action.delete"), danger: true, submit }, warning);
}
