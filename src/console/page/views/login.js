// Asks for the console's password.

import { get, post } from "../core/api.js";
import { h } from "../core/dom.js";
import { set } from "../core/state.js";
import { t } from "../core/words.js";
import { form, labelled, problem } from "../widgets/basics.js";

let failure = null;

async function logIn({ password }) {
  failure = await post("session", { password }).catch(({ status, message }) => {
    return { 401: t("login.wrong"), 429: t("login.wait") }[status] ?? message;
  });
  set({ session: await get("session") });
}

export function login() {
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
