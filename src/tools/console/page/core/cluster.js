// Conclusions from the state, which several views draw.

import { age, list } from "./format.js";
import { now, own, state } from "./state.js";
import { t } from "./words.js";

export const partitionName = ({ topic, partition }) => `${topic}-${partition}`;

export const partitionsOf = (topic) => own(state.layout.topics, topic);

export const partitionOf = (id) => (id ? partitionsOf(id.topic)?.[id.partition] : undefined);

export const allPartitions = () => Object.values(state.layout.topics).flatMap(Object.values);

/** The internal ones come last. */
export function topicNames() {
  const isInternal = (name) => name.startsWith("__");
  const names = Object.keys(state.layout.topics).sort();
  return names.sort((a, b) => isInternal(a) - isInternal(b));
}

export const isOffline = (partition) => partition.leader === null;

/**
 * The absent brokers that an offline partition waits for: any one member of the ISR. If all members
 * are back, they may have lost records, and it waits for every other replica.
 */
function awaited({ replicas, isr }) {
  const absent = (ids) => ids.filter((id) => !state.layout.brokers[id]);
  return absent(isr).length ? absent(isr) : absent(replicas);
}

export function offlineText(partition) {
  const brokers = awaited(partition);
  return `✕ ${brokers.length ? t("live.waiting", { brokers: list(brokers) }) : t("live.offline")}`;
}

export const isBehind = (partition) => partition.isr.length < partition.replicas.length;
export const outOfSync = ({ replicas, isr }) => replicas.filter((id) => !isr.includes(id));

/** Every broker that is, was, or ought to be there. */
export function brokerIds() {
  const seen = Object.keys({
    ...state.layout.brokers,
    ...state.vitals.brokers,
    ...state.conditions,
  });
  const assigned = allPartitions().flatMap((partition) => partition.replicas);
  return [...new Set([...seen.map(Number), ...assigned])].sort((a, b) => a - b);
}

/** One broker as ZooKeeper, the console's probe and the demo's launcher each see it. */
export function broker(id) {
  const registration = state.layout.brokers[id];
  const vitals = state.vitals.brokers[id] ?? { metrics: {}, produced: [], fetched: [] };
  const condition = state.conditions[id] ?? { process: "running" };
  const isSilent = condition.process !== "running" || Boolean(vitals.trouble) || !vitals.address;
  const isController = state.layout.controller?.broker === id;
  const look = standing(condition.process, registration, isSilent);
  return {
    id,
    registration,
    vitals,
    condition,
    isSilent,
    isController,
    believesItControls: !isController && vitals.controller === id && look.tone !== "bad",
    heard:
      isSilent && vitals.heard_ms ? t("broker.heard", { age: age(now() - vitals.heard_ms) }) : "",
    ...look,
  };
}

function standing(process, registration, isSilent) {
  if (process === "frozen") return { tone: "frozen", mark: "❄", word: t("broker.frozen") };
  if (process === "stopping") return { tone: "warn", mark: "…", word: t("broker.stopping") };
  if (process === "down" || (isSilent && !registration)) {
    return { tone: "bad", mark: "✕", word: t("broker.down") };
  }
  if (isSilent) return { tone: "warn", mark: "?", word: t("broker.silent") };
  if (!registration) return { tone: "warn", mark: "!", word: t("broker.unregistered") };
  return { tone: "good", mark: "●", word: t("broker.up") };
}
