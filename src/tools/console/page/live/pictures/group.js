// A consumer group: its members, and beside each partition's log who reads it and how far.

import { partitionName } from "../../core/cluster.js";
import { h } from "../../core/dom.js";
import { count, sum } from "../../core/format.js";
import { has, t } from "../../core/words.js";
import { foreign, hint } from "../../widgets/basics.js";

const COLOURS = 5;

/** A group that has committed nothing has all of the log still before it. */
const lagOf = (it) => Math.max(0, it.high_watermark - Math.max(it.committed ?? 0, it.log_start));

export function group(picture, { group: { state, assignor, coordinator, members }, partitions }) {
  const sorted = members.toSorted((a, b) => a.client_id.localeCompare(b.client_id));
  const badge = (member) =>
    h("b.member", { class: `line-${sorted.indexOf(member) % COLOURS}` }, foreign(member.client_id));
  const share = ({ assignment }) =>
    assignment.map(partitionName).join(" ") ||
    (state === "Stable" ? t("live.idle") : t("live.rebalancing"));
  const longest = Math.max(1, ...partitions.map((it) => it.high_watermark));
  const row = (it) => {
    const isThis = (id) => partitionName(id) === partitionName(it);
    const owner = sorted.find((member) => member.assignment.some(isThis));
    return h(
      "tr",
      h("td", partitionName(it)),
      h("td", owner ? badge(owner) : "–"),
      h("td.log", bar(it, longest)),
      [it.committed, it.high_watermark].map((offset) => h("td.number", count(offset))),
      h("td.number", h("b", { class: lagOf(it) > 0 && "behind" }, count(lagOf(it)))),
    );
  };
  const fact = (name, value) => h("span", name, " ", h("b", value));
  const exists = state !== "Dead";
  return [
    h(
      "p.summary",
      h("b.name", foreign(picture.group)),
      h("b", exists && has(`state.${state}`) ? t(`state.${state}`) : t("state.Empty")),
      assignor && fact(t("groups.assignor"), foreign(assignor)),
      fact(t("groups.coordinator"), coordinator),
      fact(t("field.lag"), count(sum(partitions.map(lagOf)))),
    ),
    h(
      ".scroller",
      sorted.length
        ? h(
            "ul.members",
            sorted.map((member) => h("li", badge(member), " ", share(member))),
          )
        : hint(t("groups.no_members")),
      h("table", h("thead", headings()), h("tbody", partitions.map(row))),
    ),
  ];
}

const headings = () =>
  h(
    "tr",
    h("th", t("field.partition")),
    h("th", t("groups.client")),
    h("th.log", t("picture.log")),
    [t("groups.committed"), "HW", t("field.lag")].map((title) => h("th.number", title)),
  );

/** Filled up to the commit, and hollow from there to the high watermark. */
function bar(partition, longest) {
  const part = (kind, records) =>
    records > 0 &&
    h("i", { class: kind, style: `width: ${((100 * records) / longest).toFixed(1)}%` });
  const lag = lagOf(partition);
  return h(".bar", part("done", partition.high_watermark - lag), part("waiting", lag));
}
