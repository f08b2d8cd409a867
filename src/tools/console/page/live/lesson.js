// The lesson that is being given: the current step, from its question to its answer.

import { act, post } from "../core/api.js";
import { h } from "../core/dom.js";
import { mayBreak, state } from "../core/state.js";
import { marked, said, t } from "../core/words.js";
import { button, hint, panel, problem } from "../widgets/basics.js";
import { ask } from "../widgets/dialog.js";
import { hasVotes, mayVote, myVote, turnout, vote, votesFor } from "./votes.js";

const prose = (phrase) => marked(said(phrase));
const end = { action: "end" };

export const isOver = (lesson) => lesson.beats.at(-1)?.beat === "recap";

export function lesson() {
  const { title, steps, beats } = state.lesson;
  const start = beats.findLastIndex((it) => it.beat === "prepare");
  const current = beats.slice(Math.max(0, start));
  const last = beats.at(-1) ?? { beat: "prepare" };
  const number = beats[start]?.number ?? 1;
  const cue = (prediction) => () =>
    act("demo/lesson", { action: "cue", prediction, after: beats.length });
  const progress = Array.from({ length: steps }, (_, index) =>
    h("i", { class: index < number && "done" }),
  );
  const isAsking = last.beat === "step";
  const isRecap = last.beat === "recap";
  return panel(
    prose(title),
    {
      class: "lesson",
      tools: mayBreak() && button("✕", leave, { "aria-label": t("lesson.leave") }),
    },
    h(".progress", progress, h("span", t("lesson.step", { number, of: steps }))),
    h(
      ".scroller",
      {
        "data-follow": !isAsking && !isRecap && "down",
        "data-key": `${start} ${isRecap}`,
        "aria-live": "polite",
      },
      isRecap ? recap(last) : body(current, isAsking && cue),
      activity(current, last),
    ),
    mayBreak() && h("footer", footer(last, number === steps, cue)),
  );
}

/** A lesson takes long to set up again, so a stray click must not end it. */
function leave() {
  if (isOver(state.lesson)) return act("demo/lesson", end);
  const [title, action] = [t("lesson.leave_title"), t("lesson.leave_action")];
  const submit = () => post("demo/lesson", end);
  return ask({ title, action, danger: true, submit }, h("p", t("lesson.leave_hint")));
}

function body(beats, cue) {
  const [step, cued, answer] = ["step", "cued", "answer"].map((kind) =>
    beats.find((it) => it.beat === kind),
  );
  const finding = ({ text, held }) =>
    h("li", { class: held !== null && (held ? "held" : "broken") }, prose(text));
  return [
    step && [h("h3", prose(step.title)), h("p", prose(step.about))],
    step?.question && [
      h("p.question", prose(step.question)),
      choices(step, cued?.prediction, answer, cue),
    ],
    h("ul.findings", beats.filter((it) => it.beat === "finding").map(finding)),
    answer?.why && h("p.why", prose(answer.why)),
    answer?.differs && h("p.differs", h("b", t("lesson.differs")), " ", prose(answer.differs)),
  ];
}

function choices(step, prediction, answer, cue) {
  const choice = (text, index) => {
    const number = index + 1;
    const verdict = answer && (number === answer.choice ? "right" : "wrong");
    const isChosen = number === (myVote(step.id) ?? prediction);
    if (!cue && !isChosen && verdict !== "right" && !hasVotes(step.id)) return null;
    const mark = { right: "✓", wrong: "✕" }[verdict] ?? number;
    const press = mayVote(step.id) ? () => vote(step.id, number) : cue && mayBreak() && cue(number);
    const properties = { class: ["choice", verdict, isChosen && "chosen"], disabled: !press };
    const content = [h("b", mark), h("span", prose(text)), votesFor(step.id, number)];
    return button(content, press, properties);
  };
  return h(".choices", step.choices.map(choice), cue && turnout(step.id));
}

function activity(beats, last) {
  if (last.beat === "failed") return problem(`${t("lesson.failed")} ${said(last.failure)}`);
  if (["step", "answer", "pause", "recap"].includes(last.beat)) return null;
  if (beats.some((it) => it.beat === "step")) return h("p.working", t("lesson.working"));
  return h("p.working", beats[0]?.again ? t("lesson.again") : t("lesson.preparing"));
}

function recap({ points, discussion }) {
  const list = (heading, items) =>
    items.length > 0 && [
      h("h3", heading),
      h(
        "ul.points",
        items.map((item) => h("li", prose(item))),
      ),
    ];
  return [list(t("lesson.recap"), points), list(t("lesson.discussion"), discussion)];
}

function footer(last, isLastStep, cue) {
  const primary = { class: "primary" };
  if (last.beat === "recap")
    return [hint(t("lesson.passed")), button(t("lesson.finish"), leave, primary)];
  if (last.beat === "failed") return button(t("lesson.retry"), cue(null), primary);
  if (last.beat === "step")
    return last.question
      ? button(t("lesson.skip"), cue(null))
      : button(t("lesson.run"), cue(null), primary);
  const label = isLastStep ? t("lesson.recap") : t("lesson.next");
  return button(label, cue(null), { ...primary, disabled: last.beat !== "pause" });
}
