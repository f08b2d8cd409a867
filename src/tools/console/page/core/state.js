// Everything that the page knows, and where in it the reader is.

export const state = {
  /** `null` until logged in. */
  session: null,
  /** Whether the console's stream has broken off. */
  disconnected: false,
  /** The console's clock minus the browser's. */
  clockSkew: 0,
  layout: null,
  vitals: { brokers: {}, traffic: [], records: {}, topic_traffic: {} },
  groups: { list: [] },
  /** The timeline's entries, by id. */
  events: new Map(),
  conditions: {},
  scene: { readers: {} },
  lesson: null,
  /** The partition of the live view, and what is known of its replicas, by broker. */
  focus: null,
  replicas: {},
  /** What the inspector shows. */
  selected: null,
  notice: null,
};

let paint = () => {};
let isDue = false;

export function onRedraw(painter) {
  paint = painter;
}

export function redraw() {
  if (isDue) return;
  isDue = true;
  requestAnimationFrame(() => {
    isDue = false;
    paint();
  });
}

export function set(changes) {
  Object.assign(state, changes);
  redraw();
}

export const now = () => Date.now() + state.clockSkew;
export const mayChange = () => !state.session.read_only;
export const mayBreak = () => state.session.demo && mayChange();

/** Topics and groups may have any name, `constructor` among them. */
export const own = (object, name) => (Object.hasOwn(object, name) ? object[name] : undefined);

/** Leaves out what is empty. */
export function query(parameters) {
  const given = Object.entries(parameters).filter(([, value]) => (value ?? "") !== "");
  return new URLSearchParams(given).toString();
}

export function route() {
  const [view, parameters] = location.hash.slice(1).split("?");
  return { ...Object.fromEntries(new URLSearchParams(parameters)), view: view || "live" };
}

export const link = (view, parameters = {}) => `#${view}?${query(parameters)}`.replace(/\?$/, "");

export function go(view, parameters) {
  location.hash = link(view, parameters);
}
