// A topic's records each second, written and committed, and the backlog between the two.

import { h } from "../../core/dom.js";
import { count } from "../../core/format.js";
import { now, own } from "../../core/state.js";
import { t } from "../../core/words.js";
import { foreign } from "../../widgets/basics.js";
import { chart } from "../../widgets/chart.js";

const LONGEST_MS = 40_000;
const SHORTEST_MS = 10_000;
/** A rate is taken over at least so long, because a throttled client moves in bursts. */
const RATE_MS = 1500;

/** A sample is a time, the records written until then, and those that each group has committed. */
export function traffic({ topic }, { samples }) {
  const recent = samples.filter(([time]) => now() - time < LONGEST_MS);
  const rate = (total) =>
    recent.flatMap((sample) => {
      const earlier = samples.findLast(([time]) => sample[0] - time >= RATE_MS) ?? samples[0];
      const perSecond = (1000 * (total(sample) - total(earlier))) / (sample[0] - earlier[0]);
      return Number.isFinite(perSecond) ? [[sample[0], Math.max(0, Math.round(perSecond))]] : [];
    });
  const committed = (group) => (sample) => own(sample[2], group) ?? 0;
  const backlog = (name, done) => ({
    name,
    series: recent.map((sample) => [sample[0], Math.max(0, sample[1] - done(sample))]),
  });
  const groups = Object.keys(samples.at(-1)[2]);
  const named = (key, group) => foreign(t(key, { group }));
  const rates = [
    { name: t("picture.written"), series: rate(([, written]) => written) },
    ...groups.map((it) => ({ name: named("picture.read_by", it), series: rate(committed(it)) })),
  ];
  const backlogs = groups.length
    ? groups.map((it) => backlog(named("picture.unread_by", it), committed(it)))
    : [backlog(t("picture.unread"), () => 0)];
  return [
    h("p.summary", h("b.name", topic), h("span", t("field.traffic"))),
    chart(rates, count, { shortest: SHORTEST_MS }),
    h("p.summary", h("span", t("picture.backlog"))),
    chart(backlogs, count, { shortest: SHORTEST_MS, firstColour: 1 }),
  ];
}
