// Events in lanes. They are spaced by their order, because a cause and its effects may lie
// milliseconds apart, and each says when it happened.

import { brokerIds } from "../core/cluster.js";
import { h } from "../core/dom.js";
import { clock, count } from "../core/format.js";
import { redraw, state } from "../core/state.js";
import { t } from "../core/words.js";
import { button, panel } from "../widgets/basics.js";
import { isFault, label, options, shownEvents } from "./events.js";
import { selectable } from "./inspector.js";

const SHOWN = 80;
/** For so long after a fault, events are timed from it. */
const AFTERMATH_MS = 20_000;
/** In rem: how far each event starts after the one before, and the room around a label. */
const STAGGER = 0.9;
const PADDING = 1.1;
/** With more lanes, an event has its time beside its label, so that the lanes can be low. */
const ROOMY_LANES = 4;

export function timeline() {
  const lanes = [undefined, ...brokerIds()];
  const toggle = () => {
    options.everything = !options.everything;
    redraw();
  };
  const tools = button(t("live.everything"), toggle, { "aria-pressed": `${options.everything}` });
  const isLow = lanes.length > ROOMY_LANES;
  const { chips, width } = place(shownEvents().slice(-SHOWN), isLow);
  const name = (id) => h("b", id === undefined ? "ZooKeeper" : t("broker.named", { id }));
  const lane = (id) =>
    h(".lane", name(id), chips.filter((it) => it.entry.lane.broker === id).map(chip));
  return panel(
    t("live.timeline"),
    { class: ["timeline", isLow && "low"], tools },
    h(
      ".scroller",
      { "data-follow": "right" },
      h(".lanes", { style: `--width: ${width}rem` }, lanes.map(lane)),
    ),
  );
}

function place(entries, isLow) {
  const laneEnds = new Map();
  let [left, fault] = [0, null];
  const chips = entries.map((entry) => {
    const since = entry.event.time_ms - fault?.event.time_ms;
    const when =
      !isFault(entry) && since < AFTERMATH_MS ? `+${count(since)} ms` : clock(entry.event.time_ms);
    const text = entry.more ? `${label(entry)} +${entry.more}` : label(entry);
    const [name, time] = [widthOf(text), 0.85 * widthOf(when)];
    const width = PADDING + (isLow ? name + time + 0.3 : Math.max(name, time));
    // A fault opens a new chapter, clear of everything before it.
    const clear = isFault(entry)
      ? Math.max(0, ...laneEnds.values())
      : laneEnds.get(entry.lane.broker);
    left = Math.max(left + STAGGER, clear ?? 0);
    laneEnds.set(entry.lane.broker, left + width + 0.25);
    if (isFault(entry)) fault = entry;
    return { entry, text, when, left, width };
  });
  return { chips, width: Math.max(0, ...laneEnds.values()) };
}

const ruler = document.createElement("canvas").getContext("2d");

/** In rem, at the size of a chip's label. */
function widthOf(text) {
  ruler.font = `600 100px ${getComputedStyle(document.body).fontFamily}`;
  return (0.9 * ruler.measureText(text).width) / 100;
}

function chip({ entry, text, when, left, width }) {
  const kind = isFault(entry) ? "fault" : entry.event.warning && "warning";
  const style = `--left: ${left.toFixed(2)}rem; width: ${width.toFixed(2)}rem`;
  const { part, item, entry: placed } = state.stop ?? {};
  const isCurrent = (part === "events" ? item : placed)?.id === entry.id;
  return h(
    "button.chip",
    { ...selectable({ entry }, kind), style, "aria-current": isCurrent && "step" },
    h("b", text),
    h("small", when),
  );
}
