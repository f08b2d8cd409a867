// The sequence view: a lane for each client, each broker and ZooKeeper, and a row for each message.

import { brokerIds, partitionName } from "../core/cluster.js";
import { h } from "../core/dom.js";
import { clock, count, list, sum } from "../core/format.js";
import { followRecord } from "../core/picture.js";
import { redraw, state } from "../core/state.js";
import { rich, t } from "../core/words.js";
import { button, foreign, hint } from "../widgets/basics.js";
import { isShown, options, partitionsShown, recordIn } from "./sequence-filter.js";
import { describe, errorIn, partyName } from "./sequence-text.js";

const MOST_ROWS = 150;
/** With more clients than this, the last lane is shared by all that have none of their own. */
const CLIENT_LANES = 4;
const OTHERS = "client:";
/** For so long after a fault, messages are timed from it. */
const AFTERMATH_MS = 30_000;

/** `follow` is the topic, partition and offset of the record whose way is shown, if any. */
export function sequence(follow) {
  if (!state.tracing.length) return h("p.why", rich("sequence.untraced"));
  const record = follow && { partition: partitionName(follow), offset: follow.offset };
  return [record && h("h3", t("sequence.way", record)), diagram(follow), footnote()];
}

export function sequenceTools(follow) {
  if (!state.tracing.length) return null;
  return h(
    ".tools",
    follow
      ? button(t("sequence.unfollow"), () => followRecord(null))
      : [toggle("traffic", t("sequence.traffic")), toggle("allTopics", t("sequence.all_topics"))],
  );
}

/** A message in one line. */
export function captionOf(message) {
  const text = describe(message, partitionsShown(message, state.picture.follow));
  return message.kind === "event" ? text : [h("bdi", route(message)), " · ", text];
}

const route = ({ from, to }) => [from, to].filter(Boolean).map(partyName).join(" → ");

function toggle(option, label) {
  const flip = () => {
    options[option] = !options[option];
    redraw();
  };
  return button(label, flip, { "aria-pressed": `${options[option]}` });
}

function footnote() {
  const silent = Object.keys(state.layout.brokers).filter((id) => !state.tracing.includes(+id));
  const isRecent = (it) => state.messages.at(-1).time_ms - it.time_ms < 10_000;
  const counts = state.messages.filter((it) => it.kind === "omitted" && isRecent(it));
  const omitted = sum(counts.map((it) => it.fields.count));
  return [
    silent.length > 0 && hint(rich("sequence.partly_traced", { brokers: list(silent) })),
    omitted > 0 && hint(t("sequence.omitted", { count: count(omitted) })),
  ];
}

function diagram(follow) {
  const rows = rowsOf(follow);
  const messages = rows.filter((it) => it.message).map((it) => it.message);
  const lanes = lanesOf(messages);
  const current = messages.at(-1);
  const lifeline = ({ at }) => `linear-gradient(var(--rule) 0 0) ${at}% 0 / 2px 100% no-repeat`;
  const width = sum(lanes.map((it) => it.width));
  const style = `--lanes: ${width}rem; --lifelines: ${lanes.map(lifeline).join(", ")}`;
  const draw = (it) => (it.message ? row(it, { lanes, current, follow }) : steadyRow(it.steady));
  return h(
    ".diagram",
    { style },
    h(".parties", h(".lifelines", lanes.map(head))),
    h(
      "ol.scroller",
      { "data-follow": "down", tabindex: 0 },
      rows.length ? rows.map(draw) : hint(follow ? t("sequence.lost") : t("sequence.none")),
    ),
  );
}

/** Each is a message with the time that it is counted from, or a number of steady messages. */
function rowsOf(follow) {
  const rows = [];
  let origin = null;
  for (const message of state.messages) {
    if (!follow && message.name === "fault") origin = message.time_ms;
    if (isShown(message, follow)) {
      if (follow) origin ??= message.time_ms;
      rows.push({ message, origin });
    } else if (!follow && message.steady && partitionsShown(message).length) {
      if (rows.at(-1)?.steady) rows.at(-1).steady += 1;
      else rows.push({ steady: 1 });
    }
  }
  return rows.slice(-MOST_ROWS);
}

/** Each lane has its width in rem, and its middle in per cent of them all. */
function lanesOf(messages) {
  const parties = messages.flatMap(({ from, to }) => [from, to]);
  const clients = [...new Set(parties.filter((it) => it?.startsWith("client:")).reverse())];
  const sharing = clients.length > CLIENT_LANES ? clients.splice(CLIENT_LANES - 1) : [];
  const named = parties.filter((it) => it?.startsWith("broker:")).map((it) => +it.slice(7));
  const brokers = [...new Set([...brokerIds(), ...named])].sort((a, b) => a - b);
  const lanes = [
    ...clients.sort().map((party) => ({ party, width: 4.4 })),
    ...(sharing.length ? [{ party: OTHERS, sharing, width: 4.4 }] : []),
    ...brokers.map((id) => ({ party: `broker:${id}`, id, width: 3 })),
    { party: "zookeeper", width: 5.4 },
  ];
  const whole = sum(lanes.map((it) => it.width));
  let left = 0;
  return lanes.map((lane) => {
    left += lane.width;
    return { ...lane, at: +((100 * (left - lane.width / 2)) / whole).toFixed(2) };
  });
}

function head({ party, id, sharing, width }) {
  const properties = (kind) => ({ class: kind, style: `flex: ${width}` });
  if (sharing)
    return h("b", properties("is-client"), t("sequence.others", { count: sharing.length }));
  if (id === undefined) {
    const [kind, name] = [`is-${party.split(":")[0]}`, partyName(party)];
    return h("b", { ...properties(kind), title: name }, foreign(name));
  }
  const isAway = !state.layout.brokers[id] || state.conditions[id]?.process === "down";
  const mark = isAway ? "✕" : state.layout.controller?.broker === id ? "★" : "";
  const kind = ["is-broker", isAway ? "is-away" : mark && "is-controller"];
  return h("b", { ...properties(kind), title: partyName(party) }, `${mark}${id}`);
}

function row({ message, origin }, { lanes, current, follow }) {
  const laneOf = (party) => lanes.find((it) => it.party === party || it.sharing?.includes(party));
  const [from, to] = [laneOf(message.from), laneOf(message.to ?? message.from)];
  const partitions = partitionsShown(message, follow);
  const sharer = [message.from, message.to].find((party) => party && laneOf(party).sharing);
  const record = !follow && recordIn(message, partitions);
  const since = message.time_ms - origin;
  const isTimed = origin !== null && message.name !== "fault" && (follow || since < AFTERMATH_MS);
  const inside = message.to ? "to-self" : "inside";
  const shape = from === to ? inside : from.at < to.at ? "to-right" : "to-left";
  return h(
    "li",
    {
      class: [
        `is-${message.kind}`,
        toneOf(message, partitions),
        message.id === current.cause && "is-cause",
      ],
      "aria-current": message === current && "step",
    },
    h("time", isTimed ? `+${count(since)} ms` : clock(message.time_ms)),
    h(
      ".lifelines",
      { role: "img", "aria-label": route(message) },
      h("i", {
        class: shape,
        style: `left: ${Math.min(from.at, to.at)}%; width: ${Math.abs(from.at - to.at)}%`,
      }),
    ),
    h(
      "p",
      sharer && h("span.sharer", foreign(partyName(sharer))),
      describe(message, partitions),
      record && button(t("sequence.follow"), () => followRecord(record)),
    ),
  );
}

function toneOf(message, partitions) {
  if (message.name === "fault") return "tone-fault";
  if (message.fields.warning || errorIn(message, partitions)) return "tone-refusal";
  if ([message.from, message.to].includes("zookeeper")) return "tone-zookeeper";
  const isData = message.kind === "log" || ["Produce", "Fetch"].includes(message.name);
  return isData ? "tone-records" : "tone-control";
}

function steadyRow(messages) {
  const text = t("sequence.steady", { count: count(messages) });
  return h("li.is-steady", h("time"), h(".lifelines"), h("p", text));
}
