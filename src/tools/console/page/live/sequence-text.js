// A message in the reader's language: its name, its main fields and its outcome.

import { partitionName } from "../core/cluster.js";
import { h } from "../core/dom.js";
import { count, list } from "../core/format.js";
import { has, t } from "../core/words.js";
import { sentence } from "./events.js";

const MOST_PARTITIONS = 3;

export function partyName(party) {
  if (party === "zookeeper") return "ZooKeeper";
  const name = party.slice(party.indexOf(":") + 1);
  return party.startsWith("broker:")
    ? t("broker.named", { id: name })
    : name || t("sequence.nameless");
}

export function errorIn({ fields }, partitions) {
  return [fields, ...partitions].map((it) => it.error).find((it) => it && it !== "NONE");
}

/** `partitions` are those of the message's that are to be told. */
export function describe(message, partitions) {
  const { kind, name, fields } = message;
  if (kind === "event") {
    const broker = message.from.startsWith("broker:") ? +message.from.slice(7) : undefined;
    return sentence({ event: fields, lane: { broker } });
  }
  const told = partitions.slice(0, MOST_PARTITIONS).map((it) => ofPartition(message, it));
  const untold = partitions.length - told.length;
  const details = [
    ...(kind === "watch" ? [t(`message_watch.${name}`, fields)] : facts(fields)),
    ...told,
    untold > 0 && t("sequence.more_partitions", { count: untold }),
    outcome(message, partitions),
  ];
  const isFoldTold = message.folded && (kind === "answer") === (name === "Fetch");
  return [
    h("b", title(message)),
    " ",
    details.filter(Boolean).flatMap((it, index) => (index ? [t("sequence.comma"), it] : [it])),
    isFoldTold ? [" ", h("small", folded(message))] : null,
  ];
}

function title({ kind, name, fields }) {
  if (kind === "watch") return t("sequence.watch");
  if (kind === "log") return t(`message_log.${name}`);
  if (kind === "answer") return t("sequence.answer", { api: name });
  if (kind === "request") return name;
  const path = fields.partitions ? t("sequence.states") : fields.path;
  return t(`message_znode.${name}`, { path });
}

function folded({ name, folded }) {
  const facts = { count: count(folded) };
  return name === "Fetch" ? t("sequence.empty_fetches", facts) : t("sequence.repeats", facts);
}

/** Each field that has words, in the order in which the broker gives them. */
function facts(fields) {
  return Object.entries(fields).flatMap(([name, value]) => {
    const special = `message_field.${name}_${value}`;
    if (typeof value !== "string" && !Array.isArray(value) && has(special)) return t(special);
    if (!has(`message_field.${name}`) || value.length === 0 || value === -1) return [];
    return t(`message_field.${name}`, { value: Array.isArray(value) ? list(value) : value });
  });
}

function ofPartition({ kind, name }, entry) {
  const { offset, last_offset, before, ...rest } = entry;
  const isAsked = kind === "request" && name === "Fetch";
  const range =
    last_offset > offset
      ? t("sequence.offsets", { offset, last_offset })
      : isAsked
        ? t("sequence.from_offset", { offset })
        : t("sequence.offset", { offset });
  const said =
    name === "watermark"
      ? [`${before} → ${entry.high_watermark}`]
      : [offset !== undefined && range, ...facts(rest)].filter(Boolean);
  const details = said.join(t("sequence.comma"));
  const partition = partitionName(entry);
  return details ? t("sequence.partition", { partition, details }) : partition;
}

function outcome(message, partitions) {
  const { kind, name, fields } = message;
  const error = errorIn(message, partitions);
  const isRace = kind === "znode" && fields.path === "/controller" && fields.controller;
  if (error === "UNANSWERED") return h("strong", t("sequence.unanswered"));
  if (isRace && name === "read") return h("strong", t("sequence.taken"));
  if (isRace && !error) return h("strong", t("sequence.won"));
  if (isRace) return h("strong", t("sequence.lost_race", { error }));
  if (fields.refused_at === "/controller_epoch") return h("strong", t("sequence.fenced"));
  if (error) return h("strong", `✕ ${error}`);
  if (kind === "answer" && name === "Produce") return h("strong", t("sequence.acknowledged"));
  const isPlain = kind === "znode" || !["Fetch", "Metadata"].includes(name);
  return isPlain && [fields, ...partitions].some((it) => it.error) && "✓";
}
