// The class's votes on a lesson's question. Without a class, all of this shows nothing.

import { get, notify, post } from "../core/api.js";
import { h } from "../core/dom.js";
import { isRewound, redraw, state } from "../core/state.js";
import { t } from "../core/words.js";

/** This student's choices by question, and the session for which they were last asked for. */
const own = { votes: {}, session: null };

export const isStudent = () => state.session?.role === "student";

const pollOf = (id) => state.class?.questions[id];

export function myVote(id) {
  if (!isStudent()) return undefined;
  if (own.session !== state.session) askForVotes();
  return own.votes[id];
}

/** They may have been cast before the page was loaded, or in another tab. */
async function askForVotes() {
  Object.assign(own, { votes: {}, session: state.session });
  const known = await get("class").catch(() => null);
  Object.assign(own.votes, known?.votes);
  redraw();
}

export const mayVote = (id) =>
  isStudent() && !isRewound() && Boolean(pollOf(id)) && !pollOf(id).counts && !myVote(id);

export const hasVotes = (id) => pollOf(id)?.voted > 0;

export async function vote(question, choice) {
  own.votes[question] = choice;
  redraw();
  await post("class/vote", { question, choice }).catch((error) => {
    notify(error.message, "bad");
    return askForVotes();
  });
}

/** A choice's share of the votes. There is none to see while the question is open. */
export function votesFor(id, number) {
  const { counts, voted } = pollOf(id) ?? {};
  if (!counts || !voted) return null;
  const count = counts[number - 1];
  const bar = h("span", h("i", { style: `width: ${((100 * count) / voted).toFixed(1)}%` }));
  return h("span.votes", { role: "img", "aria-label": t("votes.count", { count }) }, bar, count);
}

export function turnout(id) {
  const poll = pollOf(id);
  if (!poll || !state.class.joined) return null;
  return h("p.hint.turnout", t("votes.turnout", { ...poll, joined: state.class.joined }));
}
