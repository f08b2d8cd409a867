// Consumer groups: all of them, and one with its members and its lag over time.

import { latest } from "../core/api.js";
import { partitionName } from "../core/cluster.js";
import { h } from "../core/dom.js";
import { age, count } from "../core/format.js";
import { link, now, state } from "../core/state.js";
import { has, said, t } from "../core/words.js";
import { figures, foreign, heading, hint, meter, panel, pill, problem } from "../widgets/basics.js";
import { chart, sparkline } from "../widgets/chart.js";
import { tool } from "../widgets/command.js";
import { table } from "../widgets/table.js";

const STALE_MS = 8000;
const SHARE_SHOWN = 12;

function standing({ state, heard_ms, growing }) {
  const silence = now() - heard_ms;
  const tone = { Stable: "good", Empty: "plain" }[state] ?? "warn";
  return [
    pill(tone, has(`state.${state}`) ? t(`state.${state}`) : state),
    growing && pill("bad", `▲ ${t("groups.growing")}`),
    silence > STALE_MS && pill("warn", t("broker.heard", { age: age(silence) })),
  ];
}

function trouble() {
  const why = state.groups.trouble;
  return problem(why && t("groups.trouble", { trouble: said(why) }));
}

export function groups() {
  const columns = [
    [t("field.group"), ({ name }) => h("a", { href: link("group", { name }) }, foreign(name))],
    [t("field.state"), standing],
    [t("groups.members"), (it) => count(it.members), "number"],
    [t("field.partitions"), (it) => count(it.partitions), "number"],
    [t("field.lag"), (it) => h("b", count(it.lag)), "number"],
    ["", (it) => sparkline(it.history)],
  ];
  return [
    heading(t("tab.groups")),
    trouble(),
    h("section.panel", table("groups", state.groups.list, columns, { empty: t("groups.none") })),
  ];
}

export function group({ name = "" }) {
  const summary = state.groups.list.find((it) => it.name === name);
  const { data } = summary ? latest("group", { name }) : {};
  if (!data)
    return [heading(foreign(name)), hint(summary ? t("frame.loading") : t("groups.missing"))];
  return [
    heading([foreign(name), " ", standing(summary)]),
    trouble(),
    figures(
      [t("field.lag"), count(data.lag), summary.growing && "bad"],
      [t("groups.members"), count(data.members.length)],
      [t("groups.assignor"), foreign(data.assignor || "–")],
      [t("groups.coordinator"), data.coordinator],
    ),
    h(
      ".columns",
      panel(t("groups.history"), {}, chart([{ name: t("field.lag"), series: data.history }])),
      panel(t("groups.members"), {}, members(data)),
    ),
    h("section.panel", progress(name, data)),
    tool("consumer-groups", { describe: true, group: name }),
  ];
}

function members({ members }) {
  const share = ({ assignment }) => [
    assignment.slice(0, SHARE_SHOWN).map((it) => pill("plain", partitionName(it))),
    assignment.length > SHARE_SHOWN && `+${count(assignment.length - SHARE_SHOWN)}`,
  ];
  const columns = [
    [t("groups.client"), (it) => h("span", { title: it.member_id }, foreign(it.client_id))],
    [t("field.address"), (it) => foreign(it.host)],
    [t("groups.share"), share],
  ];
  return table("members", members, columns, { empty: t("groups.no_members") });
}

function progress(name, { partitions, members }) {
  const owned = members.flatMap((it) =>
    it.assignment.map((id) => [partitionName(id), it.client_id]),
  );
  const owners = new Map(owned);
  const worst = partitions.reduce((most, it) => Math.max(most, it.lag), 0);
  return table(`group ${name}`, partitions, [
    [
      t("field.partition"),
      (it) => h("a", { href: link("topic", { topic: it.topic }) }, partitionName(it)),
    ],
    [t("groups.client"), (it) => foreign(owners.get(partitionName(it)) ?? "–")],
    [t("groups.committed"), (it) => count(it.committed), "number"],
    ["HW", (it) => count(it.high_watermark), "number"],
    [t("field.lag"), (it) => meter(it.lag / worst, count(it.lag))],
  ]);
}
