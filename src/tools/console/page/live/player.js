// The player's bar and keys: pause, step, scrub, play slowly, and save.

import { h } from "../core/dom.js";
import { forgetChoice } from "../core/picture.js";
import { goLive, goTo, heldMoment, player } from "../core/player.js";
import { atTime, compare, countUntil, END } from "../core/recording.js";
import { isRewound, isSaved, redraw, route, state } from "../core/state.js";
import { t } from "../core/words.js";
import { button, select } from "../widgets/basics.js";
import { isShownEvent, sentence } from "./events.js";
import { captionOf } from "./sequence.js";
import { isShown } from "./sequence-filter.js";

const TICK_MS = 40;
/** At the speed `stops`, each stop is shown for so long. */
const STOP_MS = 700;
const SPEEDS = ["1", "0.5", "0.1", "0.01"];
/** Drawn, because a font may lack these signs or show them as emoji. */
const ICONS = {
  first: "2,2 4,2 4,7 13,2 13,14 4,9 4,14 2,14",
  back: "10,2 11.5,3.5 7,8 11.5,12.5 10,14 4,8",
  play: "4,2 14,8 4,14",
  pause: "3,2 7,2 7,14 9,14 9,2 13,2 13,14 3,14",
  forward: "6,2 4.5,3.5 9,8 4.5,12.5 6,14 12,8",
  last: "14,2 12,2 12,7 3,2 3,14 12,9 12,14 14,14",
};

let speed = SPEEDS[0];
let timer = null;

const here = () => player.position ?? heldMoment() ?? END;
const entryOf = (stop) => (stop.part === "events" ? stop.item : stop.entry);

function isEvent(stop) {
  const entry = entryOf(stop);
  return Boolean(entry) && isShownEvent(entry);
}

/** While the messages are drawn, each of their rows is a stop. */
function isStop(stop) {
  const { kind, follow } = state.picture;
  if (kind !== "messages" || !state.tracing.length) return isEvent(stop);
  return stop.part === "messages" && isShown(stop.item, follow);
}

/** The next of these frames that passes a test, in the direction 1 or -1. */
function neighbour(frames, direction, test) {
  const [from, { start }] = [here(), player.recording];
  const count = countUntil(frames, from);
  for (let at = direction > 0 ? count : count - 1; frames[at]; at += direction) {
    if (frames[at].time < start.time) break;
    if (compare(frames[at], from) !== 0 && test(frames[at])) return frames[at];
  }
  return null;
}

/** Past the first stop lies the beginning, and past the last the end. */
function move(frames, direction, test) {
  goTo(neighbour(frames, direction, test) ?? (direction > 0 ? null : player.recording.start));
}

function pause() {
  clearInterval(timer);
  timer = null;
}

function step(direction, test = isStop) {
  pause();
  if (direction < 0 || isRewound()) move(player.recording.stops, direction, test);
}

/** Goes to a lesson's question or answer, with the picture that the lesson chose for it. */
function turn(direction) {
  pause();
  forgetChoice();
  if (direction < 0 || isRewound()) move(player.recording.turns, direction, () => true);
}

function jump(position) {
  pause();
  goTo(position);
}

const isAtEnd = () => !player.position || player.position.time >= player.recording.endTime;

function togglePlay() {
  if (timer) pause();
  else if (!player.position) goTo(heldMoment() ?? atTime(player.recording.endTime));
  else {
    if (isSaved() && isAtEnd()) goTo(player.recording.start);
    play();
  }
  redraw();
}

function play() {
  let last = performance.now();
  timer = setInterval(() => {
    const elapsed = performance.now() - last;
    if (isAtEnd()) return jump(null);
    if (speed === "stops" && elapsed < STOP_MS) return;
    last += elapsed;
    if (speed === "stops") move(player.recording.stops, 1, isStop);
    else goTo(atTime(player.position.time + elapsed * speed));
  }, TICK_MS);
}

const KEYS = {
  ArrowLeft: (event) => step(-1, event.shiftKey ? isEvent : isStop),
  ArrowRight: (event) => step(1, event.shiftKey ? isEvent : isStop),
  " ": togglePlay,
  PageUp: () => turn(-1),
  PageDown: () => turn(1),
  Home: () => jump(player.recording.start),
  End: () => jump(null),
};

/** A field that is typed in keeps all keys, and a button keeps the space bar. */
export function onKey(event) {
  const isOurs =
    (isSaved() || route().view === "live") &&
    state.layout &&
    !(event.altKey || event.ctrlKey || event.metaKey) &&
    !event.target.closest("dialog, select, textarea, input:not([type=range])") &&
    !(event.key === " " && event.target.closest("button, summary"));
  if (!isOurs || !Object.hasOwn(KEYS, event.key)) return;
  event.preventDefault();
  KEYS[event.key](event);
}

export function playerBar() {
  const { start, endTime, turns } = player.recording;
  const length = Math.max(1, endTime - start.time);
  const offset = Math.max(0, Math.min(length, (state.shownTime ?? endTime) - start.time));
  const isRunning = Boolean(timer) || !isRewound();
  const hasTurns = turns.length > 0;
  const onchange = (event) => {
    speed = event.target.value;
    redraw();
  };
  const speeds = [...SPEEDS.map((it) => [it, `${it}×`]), ["stops", t("player.by_event")]];
  return h(
    "section.panel.player",
    { class: isRewound() && "rewound", "aria-label": t("player.name") },
    h(
      ".controls",
      h(
        ".keys",
        control("first", hasTurns ? t("player.previous_step") : t("player.first"), () => turn(-1)),
        control("back", t("player.back"), () => step(-1)),
        isRunning
          ? control("pause", t("player.pause"), togglePlay)
          : control("play", t("player.play"), togglePlay),
        control("forward", t("player.forward"), () => step(1), !isRewound()),
        control(
          "last",
          hasTurns ? t("player.next_step") : t("player.last"),
          () => turn(1),
          !isRewound(),
        ),
      ),
      scrubber(offset, length),
      h("time", t("unit.seconds", { count: (offset / 1000).toFixed(isRewound() ? 3 : 0) })),
      select(t("player.speed"), speeds, speed, { onchange }),
      !isSaved() && [liveButton(), saveLink()],
    ),
    h("p.caption", { "aria-live": timer ? "off" : "polite" }, caption()),
  );
}

function control(icon, label, onclick, disabled) {
  const shape = h("svg", { viewBox: "0 0 16 16" }, h("polygon", { points: ICONS[icon] }));
  return button(shape, onclick, { "aria-label": label, title: label, disabled });
}

/** The marks under it are the lesson's steps. */
function scrubber(offset, length) {
  const { start, turns } = player.recording;
  const oninput = (event) => jump(atTime(start.time + Number(event.target.value)));
  const mark = ({ time }) =>
    h("i", { style: `left: ${((100 * (time - start.time)) / length).toFixed(1)}%` });
  const steps = turns.filter((it) => it.beat === "step" && it.time >= start.time);
  const range = { type: "range", min: 0, max: length, value: offset, "data-choice": offset };
  return h(
    ".scrubber",
    h("input", { ...range, "aria-label": t("player.position"), oninput }),
    h("span", steps.map(mark)),
  );
}

function liveButton() {
  const isLive = state.shownTime === null;
  const onclick = () => {
    pause();
    goLive();
  };
  const properties = { class: ["go-live", !isLive && "primary"], "aria-pressed": `${isLive}` };
  return button(t("player.live"), onclick, properties);
}

function saveLink() {
  const download = `${state.lesson?.name.replace(/\.toml$/, "") ?? "zurau"}.html`;
  const title = t("player.save_hint");
  return h("a.button", { href: "api/recording", download, title }, t("player.save"));
}

function caption() {
  const { stop, shownTime } = state;
  if (stop) {
    const text = stop.part === "messages" ? captionOf(stop.item) : sentence(stop.item);
    return [text, player.recording.isInGap(stop) && [" · ", t("player.gap")]];
  }
  if (shownTime === null) return t("player.live_hint");
  if (player.recording.isInGap({ time: shownTime })) return t("player.gap");
  return isRewound() ? t("player.keys") : t("player.held");
}
