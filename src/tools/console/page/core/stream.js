// Keeps the state up with what the console pushes.

import { get } from "./api.js";
import { partitionOf, topicNames } from "./cluster.js";
import { losses } from "./losses.js";
import { query, redraw, route, set, state } from "./state.js";

const KEPT_EVENTS = 1500;
const RETRY_MS = 1000;
let source = null;
let subscription = null;
let lessonFocus = null;

const handlers = {
  layout: (layout) => set({ layout, disconnected: false }),
  vitals: (vitals) => set({ vitals, clockSkew: vitals.now_ms - Date.now() }),
  groups: (groups) => set({ groups }),
  conditions: (conditions) => set({ conditions }),
  scene: (scene) => set({ scene }),
  events(entries) {
    for (const entry of entries) state.events.set(entry.id, entry);
    for (const id of state.events.keys()) {
      if (state.events.size > KEPT_EVENTS) state.events.delete(id);
    }
  },
  lesson(lesson) {
    const partition = lesson?.beats.findLast((it) => it.beat === "focus")?.partition;
    if (partition && JSON.stringify(partition) !== lessonFocus) focusOn(partition);
    lessonFocus = JSON.stringify(partition);
    state.lesson = lesson;
  },
  replica({ broker, log_end, view }) {
    const known = state.replicas[broker];
    state.replicas[broker] = view
      ? { ...view, ...losses(known, view) }
      : (known ?? { log_end, records: [], discarded: [] });
  },
};

export function focusOn(focus) {
  if (focus?.topic === state.focus?.topic && focus?.partition === state.focus?.partition) return;
  // Until the next frame subscribes anew, the stream would still tell of the former partition.
  source?.close();
  subscription = null;
  set({ focus, replicas: {} });
}

/** Subscribes to what the page now shows. A hidden tab gives its connection back. */
export function follow() {
  if (state.layout && !partitionOf(state.focus)) {
    const [topic] = topicNames().filter((name) => !name.startsWith("__"));
    focusOn(topic ? { topic, partition: 0 } : null);
  }
  const focus = route().view === "live" && state.layout ? state.focus : null;
  const parameters = query({ ...focus, replicas: focus && partitionOf(focus)?.replicas });
  const wanted = state.session && !document.hidden ? `api/stream?${parameters}` : null;
  if (wanted === subscription) return;
  source?.close();
  subscription = wanted;
  if (!wanted) return;
  source = new EventSource(wanted);
  for (const [name, handle] of Object.entries(handlers)) {
    source.addEventListener(name, (message) => {
      handle(JSON.parse(message.data));
      redraw();
    });
  }
  source.onerror = () => {
    source.close();
    set({ disconnected: true });
    setTimeout(reconnect, RETRY_MS);
  };
}

/** The console may be another one by now, with other events and another password. */
async function reconnect() {
  try {
    set({ session: await get("session"), events: new Map() });
    subscription = null;
  } catch {
    setTimeout(reconnect, RETRY_MS);
  }
}
