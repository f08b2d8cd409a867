// A topic's messages: finding them, and sending one.

import { latest, notify, post, refresh } from "../core/api.js";
import { partitionsOf, topicNames } from "../core/cluster.js";
import { h } from "../core/dom.js";
import { count, moment } from "../core/format.js";
import { go, link, mayChange, state } from "../core/state.js";
import { said, t } from "../core/words.js";
import {
  button,
  form,
  heading,
  hint,
  labelled,
  payload,
  pill,
  problem,
  select,
} from "../widgets/basics.js";
import { tool } from "../widgets/command.js";
import { ask } from "../widgets/dialog.js";
import { table } from "../widgets/table.js";

export function messages({ view, ...search }) {
  search.topic ??= state.focus?.topic ?? topicNames()[0];
  if (!search.topic) return [heading(t("tab.messages")), hint(t("topics.none"))];
  const time = search.time && new Date(search.time).getTime();
  const answer = latest("messages", { ...search, time }, Number.POSITIVE_INFINITY);
  const compose =
    mayChange() && button(t("messages.send"), () => send(search.topic), { class: "primary" });
  return [
    heading(t("tab.messages"), compose),
    searchForm(search),
    h(
      "section.panel",
      problem(answer.error),
      answer.data ? results(search, answer.data) : answer.isAsked && hint(t("frame.loading")),
    ),
    tool("console-consumer", { topic: search.topic, "from-beginning": true }),
  ];
}

function searchForm(search) {
  const submit = (values) => {
    refresh();
    go("messages", values);
  };
  const input = (name, properties) => h("input", { name, value: search[name], ...properties });
  const onchange = (event) => submit({ topic: event.target.value });
  return form(
    submit,
    { class: ["panel", "search"], "data-key": JSON.stringify(search) },
    labelled(
      t("field.topic"),
      select(t("field.topic"), topicNames(), search.topic, { name: "topic", onchange }),
    ),
    labelled(
      t("field.partition"),
      input("partition", { type: "number", min: 0, placeholder: t("messages.all") }),
    ),
    labelled(t("messages.from_offset"), input("offset", { type: "number", min: 0 })),
    labelled(t("messages.from_time"), input("time", { type: "datetime-local", step: 1 })),
    labelled(t("messages.filter"), input("filter", { type: "search" })),
    h("button", t("messages.find")),
  );
}

function results(search, { messages, scanned, cut_short, next, unread }) {
  const rows = messages.map(([partition, record]) => ({ partition, ...record }));
  const value = (row) =>
    row.marker ? pill("plain", t(`marker.${row.marker}`)) : payload(row.value);
  const headers = (row) => [
    row.headers.map(([name, value]) => h("div", payload(name), " = ", payload(value))),
    row.headers_left_out > 0 && pill("warn", `+${count(row.headers_left_out)}`),
  ];
  const columns = [
    [t("field.partition"), (row) => row.partition, "number"],
    ["Offset", (row) => count(row.offset), "number"],
    [t("field.time"), (row) => moment(row.timestamp), "narrow"],
    [t("field.key"), (row) => !row.marker && payload(row.key), "payload"],
    [t("field.value"), value, "payload"],
    [t("field.headers"), headers, "payload"],
  ];
  const offset = next[search.partition];
  const failures = Object.entries(unread).slice(0, 5);
  return [
    hint(
      t("messages.found", { found: count(rows.length), scanned: count(scanned) }),
      " ",
      offset !== undefined &&
        h("a", { href: link("messages", { ...search, offset }) }, t("messages.more")),
    ),
    problem(cut_short && t("messages.cut_short")),
    failures.map(([partition, why]) =>
      problem(t("messages.unread", { partition, why: said(why) })),
    ),
    table("messages", rows, columns, { empty: t("messages.none") }),
  ];
}

function send(topic) {
  const submit = async ({ partition, key, value, headers }) => {
    const lines = headers.split(/\r?\n/).filter((line) => line.trim());
    const stored = await post("messages", {
      topic,
      partition: partition ? Number(partition) : null,
      key: key || null,
      value,
      headers: lines.map((line) => line.match(/^([^=]*)=?(.*)$/s).slice(1)),
    });
    notify(t("messages.sent", stored));
  };
  const max = Object.keys(partitionsOf(topic) ?? {}).length - 1;
  ask(
    { title: t("messages.send_to", { topic }), action: t("action.send"), submit },
    labelled(t("field.key"), h("input", { name: "key", placeholder: "null" })),
    labelled(t("field.value"), h("textarea", { name: "value", rows: 3 })),
    labelled(t("field.headers"), h("textarea", { name: "headers", placeholder: "name=value" })),
    labelled(
      t("field.partition"),
      h("input", {
        type: "number",
        name: "partition",
        min: 0,
        max,
        placeholder: t("messages.any"),
      }),
    ),
  );
}
