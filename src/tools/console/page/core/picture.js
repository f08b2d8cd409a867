// Which picture the live view shows: the reader's choice, or else the lesson's, or else a default.

import { partitionName, partitionOf, topicNames } from "./cluster.js";
import { isRewound, own, redraw, state } from "./state.js";

/** What the reader has chosen. It lasts until a running lesson shows something new. */
const choice = { kind: null, focus: null, follow: undefined };
let firstPartition = null;
let picturesSeen = 0;

/** Whether the console polls a partition for this page. Others see what is recorded anyway. */
export const mayAsk = () => !isRewound() && state.session.role !== "student";

export const isRecorded = (id) => own(state.commits, partitionName(id)) !== undefined;

export function chooseKind(kind) {
  choice.kind = kind;
  redraw();
}

export function focusOn(focus) {
  Object.assign(choice, { focus, kind: "replicas" });
  redraw();
}

export function followRecord(follow) {
  Object.assign(choice, { follow, kind: "messages" });
  redraw();
}

export function forgetChoice() {
  Object.assign(choice, { kind: null, focus: null, follow: undefined });
}

function ownFocus() {
  const { focus } = choice;
  return partitionOf(focus) && (mayAsk() || isRecorded(focus)) ? focus : null;
}

function defaultFocus() {
  if (!mayAsk() || !partitionOf(firstPartition)) {
    const isStudents = (name) => name.startsWith("student-");
    const names = topicNames().filter((name) => !name.startsWith("__"));
    const all = names.sort((a, b) => isStudents(a) - isStudents(b));
    const recorded = () => all.flatMap((topic) => partitionIds(topic)).find((id) => isRecorded(id));
    const first = all.length ? { topic: all[0], partition: 0 } : null;
    if (!mayAsk()) return recorded() ?? first;
    firstPartition = first;
  }
  return firstPartition;
}

export const partitionIds = (topic) =>
  Object.keys(own(state.layout.topics, topic) ?? {}).map((index) => ({
    topic,
    partition: Number(index),
  }));

/** Sets `state.focus` and `state.picture`, and gives the partition that this page must ask for. */
export function showPicture() {
  const { pictures, chosen } = state;
  if (!isRewound()) {
    if (pictures.length && pictures.length !== picturesSeen) forgetChoice();
    picturesSeen = pictures.length;
  }
  const mine = ownFocus();
  const shared = partitionOf(chosen) ? chosen : null;
  const focus = mine ?? shared ?? defaultFocus();
  const kind = choice.kind ?? pictures.at(-1)?.kind ?? "replicas";
  state.focus = focus;
  state.picture = pictureOf(kind, mine, focus);
  return mayAsk() && focus !== shared ? focus : null;
}

function pictureOf(kind, mine, focus) {
  const current = state.pictures.at(-1);
  if (kind === "messages") {
    return { kind, follow: choice.follow === undefined ? current?.follow : choice.follow };
  }
  if (kind !== "replicas" && current?.kind === kind) return current;
  // The console goes on recording a picture's logs during a picture that has none.
  const last = state.pictures.findLast((it) => it.kind !== "messages" || it.follow);
  if (!mine && last?.kind === "replicas") return last;
  return { kind: "replicas", topic: focus?.topic, partitions: [focus?.partition], isFree: true };
}

/** Whether the picture is about a partition, so that its events belong on the timeline. */
export function isPictured({ topic, partition }) {
  const { picture, focus } = state;
  if (picture.kind === "replicas") {
    return topic === picture.topic && picture.partitions.includes(partition);
  }
  if (picture.kind === "messages") return topic === focus?.topic;
  const topics = picture.topics ?? [picture.topic];
  return topics.includes(topic) && partition === (picture.partition ?? partition);
}
