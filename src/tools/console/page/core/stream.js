// Where the recording comes from: the console's stream, or the saved page itself.

import { get } from "./api.js";
import { load, player } from "./player.js";
import { Recording } from "./recording.js";
import { query, redraw, set, state } from "./state.js";

const RETRY_MS = 1000;
let source = null;
let subscription = null;
/** Whether the next subscription asks for the whole recording again. */
let startsOver = false;

const handlers = {
  start(text) {
    load(new Recording(text));
    startsOver = false;
    state.clockSkew = player.recording.header.now_ms - Date.now();
  },
  frames(text) {
    const { recording } = player;
    const vitals = recording.latest("vitals");
    recording.take(text);
    const latest = recording.latest("vitals");
    if (latest !== vitals) state.clockSkew = latest.now_ms - Date.now();
    // The console keeps its recording to a budget. The page does so by fetching that again, which
    // it puts off while the reader is looking at the past.
    if (recording.size > recording.header.budget * (player.position ? 4 : 2)) {
      startsOver = true;
      subscription = null;
    }
  },
  announced(text) {
    const [name, value] = JSON.parse(text);
    player.announced[name] = value;
  },
};

/** Subscribes, asking for a partition's replicas. A hidden tab gives its connection back. */
export function follow(partition) {
  const wanted = state.session && !document.hidden ? `api/stream?${query({ ...partition })}` : null;
  if (wanted === subscription) return;
  source?.close();
  subscription = wanted;
  if (!wanted) return;
  const known = !startsOver && player.recording;
  source = new EventSource(
    `${wanted}&recording=${known ? `${known.header.run}.${known.sequence}` : "0.0"}`,
  );
  for (const [name, handle] of Object.entries(handlers)) {
    source.addEventListener(name, (message) => {
      handle(message.data);
      redraw();
    });
  }
  source.onopen = () => set({ disconnected: false });
  source.onerror = () => {
    source.close();
    set({ disconnected: true });
    setTimeout(reconnect, RETRY_MS);
  };
}

/** The console may be another one by now, with another password. */
async function reconnect() {
  try {
    set({ session: await get("session") });
    subscription = null;
  } catch {
    setTimeout(reconnect, RETRY_MS);
  }
}

/** Loads the recording of a saved page, and gives the words that were saved with it. */
export async function unpack(element) {
  const bytes = Uint8Array.from(atob(element.textContent), (byte) => byte.charCodeAt(0));
  const unzipped = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const text = await new Response(unzipped).text();
  const split = text.indexOf("\n");
  const recording = new Recording(text.slice(split + 1));
  load(recording);
  player.position = recording.turns.find((it) => recording.has(it)) ?? recording.start;
  return JSON.parse(text.slice(0, split));
}
