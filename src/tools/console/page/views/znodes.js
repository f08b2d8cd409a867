// ZooKeeper's tree, opened along the path of one znode.

import { latest } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, moment } from "../core/format.js";
import { link, state } from "../core/state.js";
import { rich, t } from "../core/words.js";
import {
  fields,
  foreign,
  heading,
  hint,
  panel,
  payload,
  pill,
  problem,
} from "../widgets/basics.js";
import { znodeCommand } from "../widgets/command.js";

/** The znodes that have an explanation, by its name. */
const KNOWN = {
  controller: /^\/controller$/,
  epoch: /^\/controller_epoch$/,
  broker: /^\/brokers\/ids(\/|$)/,
  state: /^\/brokers\/topics\/.*\/state$/,
  topic: /^\/brokers\/topics(\/|$)/,
  config: /^\/config(\/|$)/,
  admin: /^\/admin(\/|$)/,
  isr: /^\/isr_change_notification/,
};

export function znodes({ path = "/controller" }) {
  return [
    heading(t("tab.znodes"), hint(h("code", state.session.zookeeper))),
    h(
      ".columns.explorer",
      h("nav.panel.tree", branch("", path)),
      panel(foreign(path), { class: "znode" }, znodeDetails(path)),
    ),
  ];
}

function branch(parent, chosen) {
  const { data, error } = latest("znode", { path: parent || "/" });
  if (!data) return !parent && problem(error);
  const twig = (name) => {
    const path = `${parent}/${name}`;
    const isOpen = `${chosen}/`.startsWith(`${path}/`);
    const properties = {
      href: link("znodes", { path }),
      "aria-current": path === chosen && "page",
    };
    return h("li", h("a", properties, foreign(name)), isOpen && branch(path, chosen));
  };
  const hidden = data.child_count - data.children.length;
  return h(
    "ul",
    data.children.map(twig),
    hidden > 0 && h("li", hint(t("znode.more", { count: count(hidden) }))),
  );
}

export function znodeDetails(path) {
  const { data, error } = latest("znode", { path });
  const name = Object.keys(KNOWN).find((name) => KNOWN[name].test(path));
  const explanation = name && h("p.why", rich(`meaning.${name}`));
  if (error || !data) return [explanation, problem(error)];
  return [
    explanation,
    data.data
      ? data.data.size > 0 && h("pre", payload(indented(data.data)))
      : hint(t("znode.secret")),
    fields(
      [t("znode.kind"), data.owner ? pill("gold", t("znode.ephemeral")) : t("znode.persistent")],
      data.owner && [t("znode.owner"), h("code", data.owner)],
      [t("znode.version"), data.version],
      ["czxid", data.czxid],
      [t("znode.modified"), moment(data.modified_ms)],
    ),
    znodeCommand(path),
  ];
}

/** Breaks a JSON object into a line for each of its fields, and leaves anything else as it is. */
function indented(content) {
  let depth = 0;
  const text = content.text.replace(/"(?:[^"\\]|\\.)*"|[{}[\],]/g, (token) => {
    depth += ["{", "["].includes(token) - ["}", "]"].includes(token);
    if (depth === 1 && (token === "{" || token === ",")) return `${token}\n  `;
    return depth === 0 && token === "}" ? "\n}" : token;
  });
  return content.text.startsWith("{") ? { ...content, text } : content;
}
