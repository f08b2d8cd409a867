// The live view: one screen for a projector.

import { h } from "../core/dom.js";
import { state } from "../core/state.js";
import { cluster } from "./cluster.js";
import { inspector, story } from "./inspector.js";
import { lesson } from "./lesson.js";
import { picture } from "./picture.js";
import { playerBar } from "./player.js";
import { timeline } from "./timeline.js";

export function live() {
  const side = state.selected ? inspector() : state.lesson ? lesson() : story();
  return [cluster(), picture(), h("aside", side), timeline(), playerBar()];
}
