// The side panel: what is selected, or else the story so far.

import { act } from "../core/api.js";
import { allPartitions, broker, partitionName } from "../core/cluster.js";
import { h } from "../core/dom.js";
import { clock, count, moment } from "../core/format.js";
import { link, mayBreak, set, state } from "../core/state.js";
import { said, t } from "../core/words.js";
import { znodeDetails } from "../views/znodes.js";
import { button, fields, foreign, hint, panel, payload, problem } from "../widgets/basics.js";
import { command, tool, znodeCommand } from "../widgets/command.js";
import { withoutHttp } from "../widgets/without-http.js";
import { aboutEnsemble } from "./ensemble.js";
import { isFault, label, partitionIn, sentence, shownEvents } from "./events.js";

const STORY_LENGTH = 30;

const identity = (it) =>
  it && [it.broker, it.znode, it.entry?.id, it.holder, it.record?.offset, it.record?.epoch].join();

/** The properties of a button that puts something into the inspector. */
export function selectable(selection, ...classes) {
  const isSelected = identity(selection) === identity(state.selected);
  const onclick = () => set({ selected: isSelected ? null : selection });
  return { type: "button", onclick, class: classes, "aria-pressed": `${isSelected}` };
}

export function story() {
  const line = (entry) =>
    h(
      "li",
      { class: isFault(entry) ? "fault" : entry.event.warning && "warning" },
      h("time", clock(entry.event.time_ms)),
      h("p", sentence(entry)),
    );
  return panel(
    t("inspector.story"),
    { class: "story" },
    h(
      "ol.scroller",
      { "data-follow": "down", tabindex: 0 },
      shownEvents().slice(-STORY_LENGTH).map(line),
    ),
    withoutHttp("inspector.no_decisions"),
    hint(mayBreak() ? t("inspector.advice_demo") : t("inspector.advice")),
  );
}

export function inspector() {
  const { selected } = state;
  const [title, ...content] = selected.entry
    ? aboutEvent(selected.entry)
    : selected.record
      ? aboutRecord(selected)
      : selected.znode
        ? aboutZookeeper(selected.znode)
        : aboutBroker(broker(selected.broker));
  const tools = button("✕", () => set({ selected: null }), { "aria-label": t("action.close") });
  return panel(title, { class: "inspector", tools }, h(".scroller", content));
}

function aboutZookeeper(path) {
  return ["ZooKeeper", aboutEnsemble(), h("h3", h("code", path)), znodeDetails(path)];
}

function aboutBroker(it) {
  const held = allPartitions().filter((partition) => partition.replicas.includes(it.id));
  const led = held.filter((partition) => partition.leader === it.id);
  const changes = [...state.events.values()].filter(({ event }) => event.broker === it.id);
  const change = changes.findLast(({ event }) => event.kind !== "process_ended");
  return [
    t("broker.named", it),
    mayBreak() && faults(it),
    fields(
      [t("field.state"), `${it.mark} ${it.word} ${it.heard}`],
      [t("field.address"), it.vitals.address],
      [t("field.broker_epoch"), it.registration?.epoch],
      it.isController && [t("field.controller_epoch"), state.layout.controller.epoch],
      [t("field.leads"), `${count(led.length)} / ${count(held.length)}`],
      [t("field.believed_controller"), it.vitals.controller],
    ),
    change && h("p.why", sentence(change)),
    !state.session.demo && it.vitals.trouble && problem(said(it.vitals.trouble)),
    mayBreak()
      ? command("demo", it.condition.process === "down" ? "start" : "kill", it.id)
      : znodeCommand(`/brokers/ids/${it.id}`),
  ];
}

function faults({ id, condition }) {
  const { process, cut_from_zookeeper, cut_from_peers, zookeeper_delay_ms, peers_delay_ms } =
    condition;
  const control = ([fault, isPossible]) => {
    const kind = ["kill", "empty-disk"].includes(fault)
      ? "danger"
      : ["start", "thaw", "heal"].includes(fault) && "primary";
    const inflict = () => act("demo/fault", { fault, broker: id });
    return button(t(`fault.${fault}`), inflict, { class: kind, disabled: !isPossible });
  };
  const ofProcess = {
    kill: process !== "down",
    stop: process === "running" || process === "frozen",
    start: process === "down",
    freeze: process === "running",
    thaw: process === "frozen",
    "empty-disk": process === "down",
  };
  const ofLinks = {
    "cut-zookeeper": !cut_from_zookeeper,
    "cut-peers": !cut_from_peers,
    "slow-zookeeper": !zookeeper_delay_ms,
    "slow-peers": !peers_delay_ms,
    heal: cut_from_zookeeper || cut_from_peers || zookeeper_delay_ms || peers_delay_ms,
  };
  return [
    h(".faults", Object.entries(ofProcess).map(control)),
    h(".faults.wide", Object.entries(ofLinks).map(control)),
  ];
}

function aboutRecord({ record, holder, topic, partition }) {
  const { offset, marker } = record;
  return [
    t("inspector.record", record),
    fields(
      [t("field.partition"), partitionName({ topic, partition })],
      [t("field.replica"), t("broker.named", { id: holder })],
      [t("field.leader_epoch"), record.epoch],
      [t("field.time"), moment(record.timestamp)],
      record.producer !== null && [t("field.producer_id"), record.producer],
      marker && [t("field.marker"), t(`marker.${marker}`)],
      !marker && [t("field.key"), payload(record.key)],
      !marker && [t("field.value"), payload(record.value)],
    ),
    h(
      "p",
      h(
        "a",
        { href: link("segments", { topic, partition, broker: holder, offset }) },
        t("inspector.on_disk"),
      ),
    ),
    tool("console-consumer", { topic, partition, offset, "max-messages": 1 }),
  ];
}

function aboutEvent(entry) {
  const { event, lane, more } = entry;
  const partition = partitionIn(event);
  const isBrokers = lane.source === "broker";
  return [
    label(entry),
    h("p.why", sentence(entry)),
    more > 0 && hint(t("inspector.more", { more })),
    fields(
      [t("field.time"), moment(event.time_ms)],
      [t("field.source"), t(`source.${lane.source}`, lane)],
      isBrokers && [t("field.log_line"), foreign(event.text)],
    ),
    isFault(entry) && faultCommand(event),
    partition && tool("topics", { describe: true, topic: partition.topic }),
    event.group && tool("consumer-groups", { describe: true, group: event.group }),
  ];
}

/** The command line has no way to delete a single log, as a lesson may. */
function faultCommand({ fault, broker, delay_ms, partition }) {
  if (partition) return null;
  const target = broker && fault !== "add-broker" ? [broker] : [];
  return command("demo", fault, ...target, delay_ms ? { "delay-ms": delay_ms } : {});
}
