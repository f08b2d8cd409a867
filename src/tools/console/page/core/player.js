// The position in the recording, from which the state is filled before each drawing.

import { atTime, compare, END } from "./recording.js";
import { isSaved, redraw, state } from "./state.js";

/** What each part is until the recording has it. */
const DEFAULTS = { ...state };

export const player = {
  recording: null,
  /** The parts that are about the present only, by name. */
  announced: {},
  /** A moment, a stop or a lesson's turn. `null` is live. */
  position: null,
  /** The answer whose moment the reader has chosen not to keep on the screen. */
  released: null,
};

const filled = new Set();

export function load(recording) {
  const isSameRun = recording.header.run === player.recording?.header.run;
  if (!isSameRun) player.announced = {};
  if (!isSameRun || (player.position && !recording.has(player.position))) {
    player.position = null;
  }
  player.recording = recording;
  redraw();
}

/** A saved page is never live. Its end is a moment like any other. */
export function goTo(position) {
  const { start, endTime } = player.recording;
  const wanted = position ?? (isSaved() ? atTime(endTime) : null);
  player.position = wanted && wanted.time < start.time ? start : wanted;
  // A record or an event that was selected may not exist at the new moment.
  if (state.selected?.entry || state.selected?.record) state.selected = null;
  redraw();
}

/** Shows the cluster as it is now, even if a step's moment was being kept. */
export function goLive() {
  player.released = player.recording?.turns.at(-1) ?? null;
  player.position = null;
  redraw();
}

/** The moment of the last step's answer, which stays on the screen until the next step. */
export function heldMoment() {
  const { recording, released } = player;
  const turn = recording.turns.at(-1);
  const isHeld = turn?.beat === "answer" && recording.has(turn) && recording.latest("lesson");
  return isHeld && !(released && compare(released, turn) === 0) ? turn : null;
}

/** Fills the state. Only the live view rewinds; the other views always show the present. */
export function showMoment(mayRewind) {
  const { recording, announced } = player;
  if (!recording) return;
  const position = mayRewind ? player.position : null;
  const held = mayRewind && !position ? heldMoment() : null;
  const stop = position?.part ? position : null;
  const moment = stop ? recording.extentOf(stop) : (position ?? held ?? END);
  const recorded = recording.at(moment);
  // A part that is both announced and recorded reaches the recording later.
  const parts = moment === END ? { ...recorded, ...announced } : { ...announced, ...recorded };
  for (const name of Object.keys(parts)) filled.add(name);
  for (const name of filled) state[name] = parts[name] ?? DEFAULTS[name];
  const beats = state.lesson?.beats ?? [];
  Object.assign(state, {
    stop,
    shownTime: (position ?? held)?.time ?? null,
    rewound: Boolean(position),
    pictures: beats.filter((it) => it.beat === "show").map((it) => it.picture),
  });
  if (held) state.lesson = recording.latest("lesson");
}
