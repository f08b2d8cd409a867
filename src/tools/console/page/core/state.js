// Everything that the page shows, and where in it the reader is.
//
// Before each drawing the player fills in every part of the recording, under its name and as it was
// at the shown moment. What stands here is what a part is until the recording has it.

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
  /** The timeline's entries, oldest first. */
  events: [],
  /** The messages, oldest first, and the brokers that report theirs. */
  messages: [],
  tracing: [],
  conditions: {},
  zookeepers: [],
  scene: { readers: {} },
  lesson: null,
  /** How many students have joined, and their votes by question. */
  class: null,
  own_lessons: [],
  /** The replicas and the groups' commits of the partitions that are polled, by key. */
  replica: {},
  commits: {},
  /** The partition that a lesson or the teacher has chosen, and the data of a lesson's picture. */
  chosen: null,
  details: null,
  /** The lesson's pictures so far, the picture that is shown, and the partition that it is about. */
  pictures: [],
  picture: null,
  focus: null,
  /** The time that is shown, unless that is the present. A step's moment is not `rewound`. */
  shownTime: null,
  rewound: false,
  /** The item on which the player stands, as `{ part, item }`. */
  stop: null,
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

export const now = () => state.shownTime ?? Date.now() + state.clockSkew;
export const isSaved = () => Boolean(state.session?.saved);
export const isRewound = () => state.rewound;
export const mayChange = () => !state.session.read_only && !isRewound();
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
