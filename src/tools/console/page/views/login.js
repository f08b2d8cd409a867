// Logs in, with the console's password or with the link that it has printed.

import { get, latest, post } from "../core/api.js";
import { h } from "../core/dom.js";
import { link, route, set, state } from "../core/state.js";
import { rich, t } from "../core/words.js";
import { form, hint, labelled, problem } from "../widgets/basics.js";
import { join } from "./join.js";

/** The console may be started again with another way to log in. */
const METHOD_AGE_MS = 5000;
let failure = null;

async function logIn({ password }) {
  failure = await post("session", { password }).catch(({ status, message }) => {
    return { 401: t("login.wrong"), 429: t("login.wait") }[status] ?? message;
  });
  set({ session: await get("session") });
}

/** Logs in with the token in the page's address, if there is one, and takes it out of there. */
export async function redeemLink() {
  const { view, token } = route();
  if (view !== "login") return;
  history.replaceState(null, "", link("live"));
  if (state.session) return;
  failure = await post("session", { token: token ?? "" }).catch(({ status, message }) => {
    return status === 401 ? t("login.used") : message;
  });
  set({ session: await get("session") });
}

export function login() {
  const method = latest("login", {}, METHOD_AGE_MS).data;
  if (!method) return hint(t("frame.loading"));
  if (method.class) return join();
  if (method.password) return passwordForm();
  return h(
    "section.panel.login",
    h("h1", t("login.link_title")),
    h("p", rich("login.link")),
    problem(failure),
  );
}

function passwordForm() {
  const input = h("input", { type: "password", name: "password", autofocus: true, required: true });
  return form(
    logIn,
    { class: ["panel", "login"] },
    h("h1", t("login.title")),
    labelled(t("login.password"), input),
    problem(failure),
    h("button.primary", t("login.submit")),
  );
}
