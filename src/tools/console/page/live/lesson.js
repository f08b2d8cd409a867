// The lesson that is being given: the current step, from its question to its answer.

import { act } from "../core/api.js";
import { h } from "../core/dom.js";
import { mayBreak, state } from "../core/state.js";
import { marked, said, t, words } from "../core/words.js";
import { button, hint, panel, problem } from "../widgets/basics.js";

const prose = (phrase) => marked(said(phrase));

export function lesson() {
  const { name, beats } = state.lesson;
  const { title, steps } = words.lessons.find((it) => it.name === name);
  const start = beats.findLastIndex((it) => it.beat === "step");
  const current = beats.slice(Math.max(0, start));
  const of = (kind) => current.find((it) => it.beat === kind);
  const [step, end] = [of("step"), of("end")];
  const cue = (prediction) => () =>
    act("demo/lesson", { action: "cue", prediction, after: beats.length });
  const leave = () => act("demo/lesson", { action: "end" });
  const progress = steps.map((_, index) => h("i", { class: index < step?.number && "done" }));
  const awaited = beats.at(-1)?.beat;
  return panel(
    said(title),
    {
      class: "lesson",
      tools: mayBreak() && button("✕", leave, { "aria-label": t("lesson.leave") }),
    },
    h(".progress", progress, step && h("span", t("lesson.step", step))),
    h(
      ".scroller",
      {
        "data-follow": awaited !== "step" && "down",
        "data-key": `${start}`,
        "aria-live": "polite",
      },
      step && body(step, current, awaited === "step" && cue),
      !end && awaited !== "step" && awaited !== "pause" && h("p.working", t("lesson.working")),
      end?.failure && problem(`${t("lesson.failed")} ${end.failure}`),
    ),
    mayBreak() && h("footer", footer(awaited, end, cue, leave)),
  );
}

function body(step, beats, cue) {
  const answer = beats.find((it) => it.beat === "answer");
  const prediction = beats.find((it) => it.beat === "cued")?.prediction;
  const choice = (text, index) => {
    const number = index + 1;
    const verdict = answer && (number === answer.choice ? "right" : "wrong");
    if (!cue && number !== prediction && verdict !== "right") return null;
    const mark = { right: "✓", wrong: "✕" }[verdict] ?? number;
    const properties = { class: ["choice", verdict], disabled: !cue || !mayBreak() };
    return button([h("b", mark), h("span", prose(text))], cue ? cue(number) : null, properties);
  };
  const finding = ({ text, held }) =>
    h("li", { class: held !== null && (held ? "held" : "broken") }, prose(text));
  return [
    h("h3", prose(step.title)),
    h("p", prose(step.about)),
    h("p.question", prose(step.question)),
    h(".choices", step.choices.map(choice)),
    h("ul.findings", beats.filter((it) => it.beat === "finding").map(finding)),
    answer && h("p.why", prose(answer.why)),
  ];
}

function footer(awaited, end, cue, leave) {
  if (end)
    return [
      !end.failure && hint(t("lesson.passed")),
      button(t("lesson.finish"), leave, { class: "primary" }),
    ];
  if (awaited === "step") return button(t("lesson.skip"), cue(null));
  return button(t("lesson.next"), cue(null), { class: "primary", disabled: awaited !== "pause" });
}
