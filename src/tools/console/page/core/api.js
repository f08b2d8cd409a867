// Requests to the console.

import { goLive } from "./player.js";
import { isRewound, query, redraw, set, state } from "./state.js";
import { t, words } from "./words.js";

const KEPT_ANSWERS = 200;
const NOTICE_MS = 6000;
const answers = new Map();

async function request(path, options = {}) {
  const headers = { "Accept-Language": words.language, ...options.headers };
  const response = await fetch(`api/${path}`, { ...options, headers });
  const text = await response.text();
  if (response.status === 401 && state.session) set({ session: null });
  if (!response.ok) throw Object.assign(new Error(text), { status: response.status });
  return text ? JSON.parse(text) : null;
}

export const get = (path, parameters = {}) => request(`${path}?${query(parameters)}`);

export async function post(path, body) {
  // Whoever acts on the cluster wants to see what comes of it, rather than a step's moment.
  if (path.startsWith("demo/") && path !== "demo/lesson") goLive();
  const headers = { "Content-Type": "application/json" };
  const answer = await request(path, { method: "POST", headers, body: JSON.stringify(body) });
  refresh();
  return answer;
}

/** A change whose failure needs no more than a notice. */
export const act = (path, body) => post(path, body).catch((error) => notify(error.message, "bad"));

export function notify(text, tone = "good") {
  const notice = { text, tone };
  set({ notice });
  setTimeout(() => state.notice === notice && set({ notice: null }), NOTICE_MS);
}

/**
 * The latest answer to a question, as `{ data, error }`, for a view to draw. The question is asked
 * again if the answer is older than `maxAge`, and the page is redrawn when the new one comes.
 */
export function latest(path, parameters, maxAge = 900) {
  if (isRewound()) return { error: t("player.not_recorded") };
  const key = `${path}?${query(parameters)}`;
  const answer = answers.get(key) ?? {};
  answers.delete(key);
  answers.set(key, answer);
  if (answers.size > KEPT_ANSWERS) answers.delete(answers.keys().next().value);
  if (!answer.isAsked && !(Date.now() - answer.time < maxAge)) {
    answer.isAsked = true;
    get(path, parameters)
      .then((data) => ({ data, error: null }))
      .catch((error) => ({ error: error.message }))
      .then((outcome) => {
        Object.assign(answer, outcome, { isAsked: false, time: Date.now() });
        redraw();
      });
  }
  return answer;
}

/** Has every question asked again when it is next drawn. */
export function refresh() {
  for (const answer of answers.values()) answer.time = undefined;
  redraw();
}
