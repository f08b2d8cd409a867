// The same thing as a command, to copy.

import { notify } from "../core/api.js";
import { h } from "../core/dom.js";
import { isSaved, state } from "../core/state.js";
import { t } from "../core/words.js";
import { button } from "./basics.js";

/** One word for a POSIX shell, whatever it holds. */
const quote = (word) =>
  /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;

/** A value is joined to its flag, so that one which starts with a dash stays a value. */
function flag([name, value]) {
  return value === true ? `--${name}` : `--${name}=${quote(String(value))}`;
}

export function command(...words) {
  const spell = (word) =>
    word.constructor === Object ? Object.entries(word).map(flag) : quote(`${word}`);
  const spelt = ["zurau", ...words.flatMap(spell)];
  const spans = spelt.map((word, index) => [index > 0 && " ", h("span", word)]);
  return copyable(spelt.join(" "), spans);
}

export function copyable(line, content = line) {
  const copy = async (event) => {
    // Without a secure origin there is no clipboard, and the selection has to do.
    getSelection().selectAllChildren(event.currentTarget.previousSibling);
    await navigator.clipboard?.writeText(line).then(() => notify(t("action.copied")));
  };
  return h(".command", h("code", content), button(t("action.copy"), copy));
}

/** A tool that talks to the brokers. */
export function tool(name, flags) {
  const { host, port } =
    Object.values(state.layout.brokers).find((it) => it.address)?.address ?? {};
  // A student cannot reach these addresses, and has commands of their own in the class's view.
  if (!host || state.session.role === "student") return null;
  const server = `${host.includes(":") ? `[${host}]` : host}:${port}`;
  const file = state.session.command_config;
  const fileFlag = name === "console-consumer" ? "consumer.config" : "command-config";
  return command(name, { "bootstrap-server": server, ...(file && { [fileFlag]: file }), ...flags });
}

/** A saved page does not know where ZooKeeper was. */
export const znodeCommand = (path) =>
  !isSaved() &&
  state.session.role !== "student" &&
  command("zookeeper-shell", state.session.zookeeper, "get", path);
