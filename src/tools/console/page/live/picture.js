// The middle of the live view: one picture, and the switch between those that can be shown.

import { h } from "../core/dom.js";
import { chooseKind } from "../core/picture.js";
import { state } from "../core/state.js";
import { said, t } from "../core/words.js";
import { button, hint, problem } from "../widgets/basics.js";
import { group } from "./pictures/group.js";
import { records } from "./pictures/records.js";
import { chooser, replicas } from "./pictures/replicas.js";
import { segments } from "./pictures/segments.js";
import { traffic } from "./pictures/traffic.js";
import { sequence, sequenceTools } from "./sequence.js";

/** The pictures that are drawn from the part `details`. */
const DETAILED = { group, records, segments, traffic };

export function picture() {
  const { kind, isFree, follow } = state.picture;
  if (kind === "messages") {
    return h(
      "section.panel.picture.sequence",
      { "data-key": kind },
      h("header", switcher(), sequenceTools(follow)),
      sequence(follow),
    );
  }
  return h(
    "section.panel.picture",
    { class: kind === "replicas" ? kind : `of-${kind}`, "data-key": kind },
    h("header", switcher(), isFree && chooser()),
    kind === "replicas" ? replicas(state.picture) : detailed(state.picture),
  );
}

function switcher() {
  const lessons = state.pictures.at(-1)?.kind;
  const kinds = [Object.hasOwn(DETAILED, lessons) && lessons, "replicas", "messages"];
  const tab = (kind) =>
    button(t(`picture.${kind}`), () => chooseKind(kind === lessons ? null : kind), {
      "aria-pressed": `${kind === state.picture.kind}`,
    });
  return h(".switcher", kinds.filter(Boolean).map(tab));
}

function detailed(picture) {
  const isOurs = JSON.stringify(state.details?.picture) === JSON.stringify(picture);
  const { data, trouble } = isOurs ? state.details : {};
  if (!data) return trouble ? problem(said(trouble)) : hint(t("frame.loading"));
  return [
    trouble && problem(t("picture.stale", { trouble: said(trouble) })),
    DETAILED[picture.kind](picture, data),
  ];
}
