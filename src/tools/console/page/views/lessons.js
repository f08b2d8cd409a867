// The list of lessons.

import { act } from "../core/api.js";
import { h } from "../core/dom.js";
import { go, mayBreak, set, state } from "../core/state.js";
import { marked, rich, said, t, words } from "../core/words.js";
import { button, heading, hint } from "../widgets/basics.js";
import { command } from "../widgets/command.js";

async function begin(name) {
  await act("demo/lesson", { action: "begin", name });
  set({ selected: null });
  go("live");
}

function card({ name, title, summary, steps }, index) {
  const isRunning = state.lesson?.name === name;
  const start = isRunning
    ? button(t("lesson.resume"), () => go("live"))
    : button(t("lesson.begin"), () => begin(name), { class: "primary" });
  return h(
    "article.panel.card",
    { "data-lesson": name },
    h("h2", h("b", index + 1), said(title)),
    h("p", marked(said(summary))),
    mayBreak()
      ? h("footer", hint(t("lesson.steps", { count: steps.length })), start)
      : command("lesson", name, { lang: words.language }),
  );
}

export function lessons() {
  return [
    heading(t("tab.lessons"), hint(mayBreak() ? t("lesson.intro") : rich("lesson.needs_demo"))),
    h(".cards", words.lessons.map(card)),
  ];
}
