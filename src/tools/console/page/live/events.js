// Events in the reader's language, and which of them are worth a class's attention.

import { partitionName } from "../core/cluster.js";
import { list } from "../core/format.js";
import { isPictured } from "../core/picture.js";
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
    ...event.damage,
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
  const key = ["label", "routine"].map((section) => `${section}.${nameOf(entry.event)}`).find(has);
  return key ? t(key, factsOf(entry)) : entry.event.kind.replaceAll("_", " ");
}

/** An event that has no words here is told as the broker's log tells it. */
export function sentence(entry) {
  const key = `event.${nameOf(entry.event)}`;
  return has(key) ? rich(key, factsOf(entry)) : entry.event.text;
}

/** Whether an event concerns the whole cluster or the picture, and is worth a class's attention. */
export function isShownEvent({ event }) {
  const partition = partitionIn(event);
  const isRoutine = event.cause === "dirty_expire";
  const isNotable = event.warning || (has(`label.${nameOf(event)}`) && !isRoutine);
  return options.everything || (isNotable && (!partition || isPictured(partition)));
}

/** Oldest first. */
export const shownEvents = () => state.events.filter(isShownEvent);
