// Says what a view lacks because it comes from a zurau broker's HTTP listener.

import { h } from "../core/dom.js";
import { list } from "../core/format.js";
import { state } from "../core/state.js";
import { rich } from "../core/words.js";

/** The phrase gets those brokers that have no such listener. Nothing if all have one. */
export function withoutHttp(key) {
  const lacking = Object.entries(state.layout.brokers).filter(([, it]) => !it.http);
  const brokers = list(lacking.map(([id]) => id));
  return lacking.length > 0 && h("p.hint.without-http", rich(key, { brokers }));
}
