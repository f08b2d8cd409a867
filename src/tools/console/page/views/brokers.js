// The brokers: their load, their share of the partitions, and what they have not yet synced.

import { allPartitions, broker, brokerIds, isBehind, isOffline } from "../core/cluster.js";
import { h } from "../core/dom.js";
import { bytes, count, sum } from "../core/format.js";
import { state } from "../core/state.js";
import { rich, t } from "../core/words.js";
import { figures, hint, meter, panel, pill } from "../widgets/basics.js";
import { chart } from "../widgets/chart.js";
import { table } from "../widgets/table.js";
import { withoutHttp } from "../widgets/without-http.js";

const CHARTED = 5;

export function brokers() {
  const partitions = allPartitions();
  const rows = brokerIds().map((id) => ({
    ...broker(id),
    leaders: partitions.filter((it) => it.leader === id).length,
    replicas: partitions.filter((it) => it.replicas.includes(id)).length,
  }));
  const registered = Object.keys(state.layout.brokers).length;
  const [behind, offline] = [isBehind, isOffline].map((test) => partitions.filter(test).length);
  const load = (title, name) => {
    const measured = rows.filter((it) => it.registration?.http || it.vitals[name].length);
    if (!measured.length) return panel(title, {}, hint(t("brokers.zurau_only")));
    const lines = measured.map((it) => ({ name: `#${it.id}`, series: it.vitals[name] }));
    const busiest = lines.sort(
      (a, b) => rows.length > CHARTED && b.series.at(-1)?.[1] - a.series.at(-1)?.[1],
    );
    return panel(title, {}, chart(busiest.slice(0, CHARTED), bytes));
  };
  return [
    figures(
      [t("tab.brokers"), `${registered} / ${rows.length}`, registered < rows.length && "bad"],
      [t("field.partitions"), count(partitions.length)],
      [t("brokers.behind"), count(behind), behind && "warn"],
      [t("brokers.offline"), count(offline), offline && "bad"],
    ),
    h(
      "section.panel",
      list(rows),
      hint(rich("brokers.explanation")),
      withoutHttp("brokers.no_metrics"),
    ),
    h(
      ".columns",
      panel(
        t("field.traffic"),
        {},
        chart([{ name: t("brokers.all_topics"), series: state.vitals.traffic }]),
      ),
      load(t("brokers.produced"), "produced"),
      load(t("brokers.fetched"), "fetched"),
    ),
  ];
}

function list(rows) {
  const unflushed = ({ vitals: { metrics } }) => {
    const [held, limit] = [metrics.unflushed_bytes, metrics.unflushed_limit_bytes];
    return limit ? meter(held / limit, `${bytes(held)} / ${bytes(limit)}`) : "–";
  };
  const name = (it) => [
    h("b", it.id),
    " ",
    it.isController && pill("gold", `★ ${t("broker.controller")}`),
  ];
  const columns = [
    ["Broker", name],
    [t("field.state"), (it) => [pill(it.tone, `${it.mark} ${it.word}`), " ", it.heard]],
    [t("field.address"), (it) => [it.vitals.address ?? "–", " ", it.registration?.rack]],
    [t("brokers.leaders"), skew(rows, "leaders")],
    [t("field.replicas"), skew(rows, "replicas")],
    [t("brokers.unflushed"), unflushed],
    [t("brokers.connections"), (it) => count(it.vitals.metrics.connections), "number"],
  ];
  return table("brokers", rows, columns, { rowClass: (it) => it.isSilent && "silent" });
}

/** A count, and how far it lies from an even share. */
function skew(rows, name) {
  const counts = rows.map((row) => row[name]);
  const even = sum(counts) / rows.length;
  return (row) => {
    const percent = even ? Math.round((100 * (row[name] - even)) / even) : 0;
    const label = `${count(row[name])} (${percent > 0 ? "+" : ""}${percent}%)`;
    return meter(row[name] / Math.max(...counts), label);
  };
}
