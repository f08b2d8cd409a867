// The last records of a partition with their keys, and those that compaction has removed.

import { partitionName } from "../../core/cluster.js";
import { h } from "../../core/dom.js";
import { list } from "../../core/format.js";
import { t } from "../../core/words.js";
import { foreign, hint, payload } from "../../widgets/basics.js";

export function records(picture, { first, log_start, log_end, rows }) {
  const line = (_, index) => {
    const offset = first + index;
    const row = rows.find((it) => it.record.offset === offset);
    const isGone = !row || row.removed;
    const fate = offset < log_start ? t("picture.deleted") : t("picture.compacted");
    return h(
      "tr",
      { class: isGone && "removed" },
      h("td.number", offset),
      (row ? content(row) : ["", ""]).map((it) => h("td.content", it)),
      h("td.fate", isGone && fate),
    );
  };
  const head = h(
    "tr",
    h("th.number", "Offset"),
    h("th", t("field.key")),
    h("th", t("field.value")),
    h("th"),
  );
  const lines = Array.from({ length: log_end - first }, line);
  return [
    h(
      "p.summary",
      h("b.name", partitionName(picture)),
      h("span", t("field.log_start"), " ", h("b", log_start)),
      h("span", "LEO ", h("b", log_end)),
    ),
    h(
      ".scroller",
      { "data-follow": "down" },
      lines.length ? h("table", h("thead", head), h("tbody", lines)) : hint(t("messages.none")),
    ),
  ];
}

function content({ record, decoded }) {
  if (record.marker) return ["", t(`marker.${record.marker}`)];
  if (!decoded) return [payload(record.key), payload(record.value)];
  const { group, partition, value } = decoded;
  const key = [foreign(group), partition && `, ${partitionName(partition)}`];
  if (!value) return [key, payload(null)];
  if (partition) return [key, t("picture.commit", value)];
  return [key, foreign(t("picture.generation", { ...value, members: list(value.members) }))];
}
