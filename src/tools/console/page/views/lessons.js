// The list of lessons.

import { notify, post } from "../core/api.js";
import { h } from "../core/dom.js";
import { go, mayBreak, set, state } from "../core/state.js";
import { marked, rich, said, t, words } from "../core/words.js";
import { isOver } from "../live/lesson.js";
import { button, heading, hint } from "../widgets/basics.js";
import { command } from "../widgets/command.js";

async function begin(name) {
  try {
    await post("demo/lesson", { action: "begin", name });
    set({ selected: null });
    go("live");
  } catch (error) {
    notify(error.message, "bad");
  }
}

function footer({ name, steps, needs_ensemble }) {
  const running = state.lesson && !isOver(state.lesson) ? state.lesson.name : null;
  const length = hint(t("lesson.steps", { count: steps }));
  if (running === name) return [length, button(t("lesson.resume"), () => go("live"))];
  const obstacle =
    (running && t("lesson.under_way")) ||
    (needs_ensemble && state.zookeepers.length < 3 && rich("lesson.needs_ensemble"));
  const properties = { class: "primary", disabled: Boolean(obstacle) };
  return [
    obstacle ? hint(obstacle) : length,
    button(t("lesson.begin"), () => begin(name), properties),
  ];
}

function card(lesson, index) {
  const { name, title, summary } = lesson;
  const isBuiltIn = words.lessons.includes(lesson);
  return h(
    "article.panel.card",
    { "data-lesson": name },
    h("h2", h("b", index + 1), marked(said(title))),
    h("p", marked(said(summary))),
    mayBreak()
      ? h("footer", footer(lesson))
      : isBuiltIn && command("lesson", name, { lang: words.language }),
  );
}

export function lessons() {
  return [
    heading(t("tab.lessons"), hint(mayBreak() ? t("lesson.intro") : rich("lesson.needs_demo"))),
    h(".cards", [...state.own_lessons, ...words.lessons].map(card)),
  ];
}
