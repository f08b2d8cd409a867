// The list of topics, and the making of a new one.

import { post } from "../core/api.js";
import { isBehind, isOffline, partitionsOf, topicNames } from "../core/cluster.js";
import { h } from "../core/dom.js";
import { count } from "../core/format.js";
import { go, link, mayChange, own, redraw, state } from "../core/state.js";
import { t } from "../core/words.js";
import { button, heading, labelled, pill } from "../widgets/basics.js";
import { sparkline } from "../widgets/chart.js";
import { ask } from "../widgets/dialog.js";
import { table } from "../widgets/table.js";

let filter = "";

export function topics() {
  const oninput = (event) => {
    filter = event.target.value;
    redraw();
  };
  const label = t("topics.filter");
  const search = h("input", {
    type: "search",
    value: filter,
    placeholder: label,
    "aria-label": label,
    oninput,
  });
  const names = topicNames().filter((name) =>
    name.toLowerCase().includes(filter.trim().toLowerCase()),
  );
  const traffic = (topic) => own(state.vitals.topic_traffic, topic);
  const columns = [
    [t("field.topic"), (topic) => h("a", { href: link("topic", { topic }) }, topic)],
    [t("field.state"), health],
    [t("field.partitions"), (topic) => count(Object.keys(partitionsOf(topic)).length), "number"],
    [t("field.replicas"), (topic) => count(partitionsOf(topic)[0]?.replicas.length), "number"],
    [t("field.offsets"), (topic) => count(own(state.vitals.records, topic)), "number"],
    [t("field.traffic"), (topic) => count(traffic(topic)?.at(-1)?.[1] ?? 0), "number"],
    ["", (topic) => sparkline(traffic(topic))],
  ];
  return [
    heading(
      t("tab.topics"),
      search,
      mayChange() && button(t("topics.create"), create, { class: "primary" }),
    ),
    h("section.panel", table("topics", names, columns, { empty: t("topics.none") })),
  ];
}

export function health(topic) {
  const partitions = Object.values(partitionsOf(topic));
  const [offline, behind] = [isOffline, isBehind].map((test) => partitions.filter(test).length);
  if (state.layout.doomed.includes(topic)) return pill("warn", t("topics.doomed"));
  if (offline) return pill("bad", `✕ ${t("topics.offline", { count: offline })}`);
  if (behind) return pill("warn", `▲ ${t("topics.behind", { count: behind })}`);
  return pill("good", `● ${t("topics.healthy")}`);
}

function create() {
  const brokers = Math.max(1, Object.keys(state.layout.brokers).length);
  const submit = async ({ topic, partitions, replicas, settings }) => {
    await post("topic/create", {
      topic,
      partitions: Number(partitions),
      replicas: Number(replicas),
      settings,
    });
    go("topic", { topic: topic.trim() });
  };
  const number = (name, value, max) =>
    h("input", { type: "number", name, value, min: 1, max, required: true });
  ask(
    { title: t("topics.create"), action: t("action.create"), submit },
    labelled(t("field.name"), h("input", { name: "topic", required: true })),
    labelled(t("field.partitions"), number("partitions", 3, 2 ** 31 - 1)),
    labelled(t("field.replicas"), number("replicas", Math.min(3, brokers), brokers)),
    labelled(
      t("topics.settings"),
      h("textarea", { name: "settings", placeholder: "min.insync.replicas=2" }),
    ),
  );
}
