// The ZooKeeper servers that the demo has started, and what can be done to them.

import { act } from "../core/api.js";
import { h } from "../core/dom.js";
import { mayBreak, state } from "../core/state.js";
import { t } from "../core/words.js";
import { button, fields } from "../widgets/basics.js";

const LOOKS = {
  leader: { tone: "leads", mark: "◆", serves: true },
  standalone: { tone: "leads", mark: "◆", serves: true },
  follower: { tone: "follows", mark: "●", serves: true },
  looking: { tone: "waits", mark: "?", serves: false },
  down: { tone: "ended", mark: "✕", serves: false },
};

const majorityRuns = () =>
  2 * state.zookeepers.filter((it) => it.role !== "down").length > state.zookeepers.length;

export function zookeeperServers() {
  const word = (role) =>
    role === "looking" && !majorityRuns() ? t("server.outvoted") : t(`server.${role}`);
  return state.zookeepers.map((it) => ({ ...it, ...LOOKS[it.role], word: word(it.role) }));
}

/** For the inspector. Nothing if the demo has no servers of its own. */
export function aboutEnsemble() {
  const servers = zookeeperServers();
  if (!servers.length) return null;
  const control = (fault, kind, isPossible) =>
    button(t(`fault.${fault}`), () => act("demo/fault", { fault }), {
      class: kind,
      disabled: !isPossible,
    });
  const isAnyDown = servers.some((it) => it.role === "down");
  return [
    mayBreak() &&
      h(
        ".faults.wide",
        control("kill-zookeeper-leader", "danger", majorityRuns()),
        servers.length > 1 && control("kill-zookeeper-quorum", "danger", majorityRuns()),
        control("start-zookeeper", "primary", isAnyDown),
      ),
    fields(...servers.map((it) => [t("server.named", it), `${it.mark} ${it.word}`])),
  ];
}
