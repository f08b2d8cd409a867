// The page's copy of the recording, and what it holds at any moment.
//
// A moment is `{ time, order }`, and so is every frame. Frames may arrive out of the order of time,
// except those of one value. A stop is the frame that adds an item to a list.

import { patched } from "./patch.js";

export const END = { time: Number.MAX_VALUE, order: 0 };
/** A value is kept whole at every so many of its frames, and patched from there. */
const CHECKPOINT_EVERY = 32;
/** How many items of a list the views are given. */
const ITEMS_SHOWN = 3000;
/** What was polled so soon after a stop is shown with it, unless another stop lies between. */
const POLL_DELAY_MS = 250;
/** A polled value comes after the items of its millisecond, whichever was recorded first. */
const AFTER_ITEMS = 2 ** 40;
/** The beats of a lesson at which what it shows begins or ends. */
const TURNS = ["step", "answer", "failed", "retry"];

export const compare = (a, b) => a.time - b.time || a.order - b.order;

/** The moment that has everything up to and including a millisecond. */
export const atTime = (time) => ({ time, order: Number.MAX_VALUE });

/** How many of these frames, which are in order, are not later than the moment. */
export function countUntil(frames, moment) {
  let [low, high] = [0, frames.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (compare(frames[middle], moment) <= 0) low = middle + 1;
    else high = middle;
  }
  return low;
}

const insert = (frames, frame) => frames.splice(countUntil(frames, frame), 0, frame);
const remove = (frames, frame) => frames.splice(frames.lastIndexOf(frame), 1);

function entryOf(map, key, make) {
  if (!map.has(key)) map.set(key, make());
  return map.get(key);
}

/** One value over time. */
class Track {
  frames = [];
  latest;
  seen = { count: 0 };

  add(frame) {
    this.latest = patched(this.latest, frame.patch);
    if (this.frames.length % CHECKPOINT_EVERY === 0) frame.value = this.latest;
    this.frames.push(frame);
  }

  at(moment) {
    const count = countUntil(this.frames, moment);
    if (count === this.frames.length) return this.latest;
    if (count === 0) return undefined;
    if (count !== this.seen.count) {
      const [whole, ...later] = this.frames.slice(
        count - 1 - ((count - 1) % CHECKPOINT_EVERY),
        count,
      );
      this.seen = {
        count,
        value: later.reduce((it, { patch }) => patched(it, patch), whole.value),
      };
    }
    return this.seen.value;
  }
}

export class Recording {
  /** Tracks by name and then by key, and lists by name. */
  values = new Map();
  lists = new Map();
  stops = [];
  /** The moments of the lesson's turns, each with its `beat`. */
  turns = [];
  size = 0;

  /** `text` is a header and the frames, a line each. */
  constructor(text) {
    const split = text.indexOf("\n");
    const header = JSON.parse(text.slice(0, split));
    this.header = header;
    this.sequence = header.sequence;
    this.start = atTime(header.begins_ms);
    this.endTime = header.begins_ms;
    this.take(text.slice(split + 1));
  }

  take(text) {
    this.size += text.length;
    for (const line of text.split("\n").filter(Boolean)) {
      const [sequence, time, name, key, payload] = JSON.parse(line);
      this.sequence = Math.max(this.sequence, sequence);
      if (key === null) this.addItem({ time, order: sequence, part: name, item: payload });
      else {
        // The layout is recorded in stages, each right after the message that brought it about.
        const order = name === "layout" ? sequence : sequence + AFTER_ITEMS;
        this.addChange(name, key, { time, order, patch: payload });
        // Items are left out of this, because a broker's clock may be ahead of the console's.
        this.endTime = Math.max(this.endTime, time);
      }
    }
  }

  addChange(name, key, frame) {
    const tracks = entryOf(this.values, name, () => new Map());
    const track = entryOf(tracks, key, () => new Track());
    const before = track.latest;
    track.add(frame);
    // Until ZooKeeper has been read, there is nothing to show.
    if (name === "layout" && before?.complete === false && track.latest.complete) {
      this.start = atTime(Math.max(this.start.time, frame.time));
    }
    if (name === "lesson") this.addTurns(before?.beats ?? [], track.latest?.beats ?? [], frame);
  }

  addTurns(before, beats, { time, order }) {
    for (const { beat } of beats.slice(before.length)) {
      if (TURNS.includes(beat)) this.turns.push({ time, order, beat });
    }
  }

  addItem(frame) {
    const list = entryOf(this.lists, frame.part, () => ({ frames: [], byId: new Map() }));
    const known = list.byId.get(frame.item.id);
    if (known) {
      known.revisions = [...(known.revisions ?? []), frame];
      return;
    }
    list.byId.set(frame.item.id, frame);
    insert(list.frames, frame);
    insert(this.stops, frame);
    // An event of the timeline comes again as a message, which has its place after its cause.
    const events = this.lists.get("events");
    const twin = frame.part === "messages" && events?.byId.get(frame.item.entry);
    if (twin && !twin.isPlaced) {
      remove(this.stops, twin);
      remove(events.frames, twin);
      insert(events.frames, Object.assign(twin, { time: frame.time, order: frame.order }));
      twin.isPlaced = true;
      frame.entry = twin.item;
    }
  }

  /** Every part that has been recorded, by name. One that is not there yet is `undefined`. */
  at(moment) {
    const parts = {};
    for (const [name, tracks] of this.values) {
      const keyed = () => [...tracks].map(([key, track]) => [key, track.at(moment)]);
      parts[name] = tracks.has("")
        ? tracks.get("").at(moment)
        : Object.fromEntries(keyed().filter(([, value]) => value));
    }
    const revised = (frame) =>
      (frame.revisions?.findLast((it) => compare(it, moment) <= 0) ?? frame).item;
    for (const [name, { frames }] of this.lists) {
      const count = countUntil(frames, moment);
      parts[name] = frames.slice(Math.max(0, count - ITEMS_SHOWN), count).map(revised);
    }
    return parts;
  }

  latest(name) {
    return this.values.get(name)?.get("")?.latest;
  }

  /** The moment that a stop shows: the stop with its effects, up to just before the next. */
  extentOf(stop) {
    const next = this.stops[countUntil(this.stops, stop)];
    const limit = atTime(stop.time + POLL_DELAY_MS);
    if (!next || compare(next, limit) > 0) return limit;
    // What comes in the next stop's own millisecond may be that stop's effect.
    return { time: next.time, order: next.time > stop.time ? -1 : next.order - 0.5 };
  }

  /** Whether there is something to show at a moment. The oldest part is dropped as it grows. */
  has(moment) {
    return compare(moment, this.start) >= 0;
  }

  isInGap({ time }) {
    return this.header.gaps.some(([from, to]) => from < time && time < to);
  }
}
