// A student joins the class, with the code from its link or from the projector.

import { get, post } from "../core/api.js";
import { h } from "../core/dom.js";
import { link, route, set } from "../core/state.js";
import { t } from "../core/words.js";
import { form, hint, labelled, problem } from "../widgets/basics.js";

let failure = null;

async function submit({ code, name }) {
  failure = await post("session", { code, name }).catch((error) => error.message);
  if (!failure) history.replaceState(null, "", link("live"));
  set({ session: await get("session") });
}

export function join() {
  const { code } = route();
  const plain = { required: true, autocomplete: "off", autocapitalize: "none" };
  return form(
    submit,
    { class: ["panel", "login"] },
    h("h1", t("join.title")),
    labelled(t("join.code"), h("input", { name: "code", value: code, ...plain })),
    labelled(t("join.name"), h("input", { name: "name", required: true, maxlength: 40 })),
    hint(t("join.privacy")),
    problem(failure),
    h("button.primary", t("join.submit")),
  );
}
