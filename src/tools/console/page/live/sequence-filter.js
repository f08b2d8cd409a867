// Which messages the sequence view shows: those of one topic, or of one record's way.

import { player } from "../core/player.js";
import { state } from "../core/state.js";
import { has } from "../core/words.js";
import { partitionIn } from "./events.js";

export const options = { traffic: false, allTopics: false };

const isSame = (a, b) => a.topic === b.topic && a.partition === b.partition;

const recorded = () => player.recording.lists.get("messages");

function isShownTopic(topic) {
  if (options.allTopics) return true;
  // Until a lesson has pictured a topic, the one in focus may be left from an earlier lesson.
  const isOpen = state.lesson && state.pictures.every((it) => it.kind === "messages" && !it.follow);
  return isOpen || !state.focus ? !/^(__|student-)/.test(topic) : topic === state.focus.topic;
}

/** What a message says of the partitions that are shown. */
export function partitionsShown({ fields }, follow) {
  const isWanted = (it) => (follow ? isSame(it, follow) : isShownTopic(it.topic));
  return (fields.partitions ?? []).filter(isWanted);
}

export function isShown(message, follow) {
  if (follow) return wayOf(follow).has(message.id);
  const { kind, name, fields } = message;
  if (kind === "omitted" || (message.steady && !options.traffic)) return false;
  if (kind === "event") return isNotable(fields);
  // The controller's clearing of its notifications belongs to no topic, and changes nothing.
  if (name === "delete" && fields.path.includes("_notification/")) return options.allTopics;
  const request = !fields.partitions && recorded()?.byId.get(message.request)?.item;
  if (request) return isShown(request);
  if (fields.topics?.length) return fields.topics.some(isShownTopic);
  return !fields.partitions?.length || partitionsShown(message).length > 0;
}

function isNotable(event) {
  const partition = partitionIn(event);
  const hasWords = has(`label.${event.fault ?? event.kind}`) && event.cause !== "dirty_expire";
  return (event.warning || hasWords) && (!partition || isShownTopic(partition.topic));
}

/** The record that a reader can follow from this message, if any. */
export function recordIn({ id, kind, name }, [first]) {
  const givesOffset = name === "append" || (kind === "answer" && name === "Produce");
  if (!givesOffset || first?.offset === undefined) return null;
  return { topic: first.topic, partition: first.partition, offset: first.offset, message: id };
}

let known = {};

/**
 * The ids of the messages that carry a record, or tell of its progress. They are sought in the
 * whole recording, because only its later append says which Produce brought the record.
 */
function wayOf(record) {
  const frames = recorded()?.frames ?? [];
  const key = [record.topic, record.partition, record.offset, record.message, frames.length].join();
  if (known.key !== key || known.frames !== frames) {
    const messages = frames.map((it) => it.item);
    known = { key, frames, way: findWay(record, messages) };
  }
  return known.way;
}

function findWay(record, messages) {
  const [way, copiers] = [new Set(), new Set()];
  const { offset } = record;
  for (const { id, kind, name, from, cause, request, fields } of messages) {
    const facts = fields.partitions?.find((it) => isSame(it, record));
    if (!facts) continue;
    const carries = facts.offset <= offset && offset <= facts.last_offset;
    if (name === "append" && carries) {
      // After a truncation, another record gets the same offset.
      if (way.has(record.message)) break;
      way.clear();
      copiers.clear();
    }
    if (name === "watermark") {
      if (facts.before <= offset && offset < facts.high_watermark) way.add(id);
    } else if (carries) {
      way.add(id);
      if (name === "copy") copiers.add(from);
      else if (kind === "log") way.add(cause);
    } else if (name === "Produce" && request && way.has(request)) {
      way.add(id);
    } else if (name === "Fetch" && kind === "request" && facts.offset > offset) {
      // A follower's next fetch is how the leader learns that it has the record.
      if (copiers.delete(from)) way.add(id);
    }
  }
  return way;
}
