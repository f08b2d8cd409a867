// Events in the reader's language, and which of them are worth a class's attention.

import { partitionName } from "../core/cluster.js";
import { list } from "../core/format.js";
import { state } from "../core/state.js";
import { has, rich, t } from "../core/words.js";

export const options = { everything: false };

const nameOf = ({ kind, fault }) => (kind === "fault" ? fault : kind);

export const isFault = ({ event }) => event.kind === "fault";

export function partitionIn({ topic, partition }) {
  return typeof partition === "number" ? { topic, partition } : partition;
}

function factsOf({ event, lane }) {
  const spelt = Object.entries(event).map(([name, fact]) => [
    name,
    Array.isArray(fact) ? list(fact) : fact,
  ]);
  const partition = partitionIn(event);
  return {
    ...Object.fromEntries(spelt),
    ...event.pass,
    me: lane.broker,
    partition: partition && partitionName(partition),
    cause: event.cause && causeOf(event.cause),
  };
}

/** A cause is a name, a name with a member's id, or a kind with a broker. */
function causeOf(cause) {
  const name = typeof cause === "string" ? cause : (cause.kind ?? Object.keys(cause)[0]);
  return has(`cause.${name}`) ? t(`cause.${name}`, cause) : name;
}

export function label(entry) {
  const key = `label.${nameOf(entry.event)}`;
  return has(key) ? t(key, factsOf(entry)) : entry.event.kind.replaceAll("_", " ");
}

/** An event that has no words here is told as the broker's log tells it. */
export function sentence(entry) {
  const key = `event.${nameOf(entry.event)}`;
  return has(key) ? rich(key, factsOf(entry)) : entry.event.text;
}

/** Oldest first: what concerns the whole cluster, or the partition that is shown. */
export function shownEvents() {
  const focus = state.focus && partitionName(state.focus);
  const isWanted = ({ event }) => {
    const partition = partitionIn(event);
    const isRoutine = event.cause === "dirty_expire";
    const isNotable = event.warning || (has(`label.${nameOf(event)}`) && !isRoutine);
    return isNotable && (!partition || partitionName(partition) === focus);
  };
  const entries = [...state.events.values()].filter(
    (entry) => options.everything || isWanted(entry),
  );
  return entries.sort((a, b) => a.event.time_ms - b.event.time_ms || a.id - b.id);
}
