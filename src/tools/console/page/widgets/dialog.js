// A form over the page, for a change that needs some input or a second thought.

import { h } from "../core/dom.js";
import { t } from "../core/words.js";
import { button, form, problem } from "./basics.js";

/** `submit` gets the fields by name. If it fails, the form stays open and says why. */
export function ask({ title, action, danger, submit }, ...content) {
  const dialog = document.querySelector("dialog");
  const failure = h("div");
  const confirm = h("button", { class: danger ? "danger" : "primary" }, action);
  const attempt = async (values) => {
    confirm.disabled = true;
    try {
      await submit(values);
      dialog.close();
    } catch (error) {
      failure.replaceChildren(problem(error.message));
      confirm.disabled = false;
    }
  };
  const cancel = button(t("action.cancel"), () => dialog.close());
  dialog.replaceChildren(
    form(attempt, {}, h("h2", title), content, failure, h(".tools", cancel, confirm)),
  );
  dialog.showModal();
}
