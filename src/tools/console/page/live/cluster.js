// The picture of the cluster: ZooKeeper, the brokers with their wires, and the clients.

import { act } from "../core/api.js";
import { broker, brokerIds, partitionName } from "../core/cluster.js";
import { h } from "../core/dom.js";
import { count } from "../core/format.js";
import { link, mayBreak, set, state } from "../core/state.js";
import { t } from "../core/words.js";
import { button, foreign, hint, panel, select } from "../widgets/basics.js";
import { sparkline } from "../widgets/chart.js";
import { zookeeperServers } from "./ensemble.js";
import { selectable } from "./inspector.js";

/** More brokers than this are listed one below the other. */
const SIDE_BY_SIDE = 3;

let acks = "all";

export function cluster() {
  const ids = brokerIds();
  const add = () => act("demo/fault", { fault: "add-broker" });
  const tools = mayBreak() && button("+ Broker", add, { "aria-label": t("fault.add-broker") });
  return panel(
    t("live.cluster"),
    { class: "cluster", tools },
    h(
      ".scroller",
      zookeeper(),
      h(".brokers", { class: ids.length > SIDE_BY_SIDE && "stacked" }, ids.map(broker).map(node)),
      state.session.demo ? actors() : clients(),
    ),
  );
}

/** The servers are known only where the demo has started them. */
function zookeeper() {
  const { controller, trouble } = state.layout;
  const servers = zookeeperServers();
  const isStale = trouble || (servers.length > 0 && !servers.some((it) => it.serves));
  const server = ({ id, tone, mark, word }) =>
    h("span.server", { class: tone }, h("b", `${id} ${mark}`), " ", word);
  return h(
    "button.zookeeper",
    selectable({ znode: "/controller" }, isStale && "silent"),
    h("b", "ZooKeeper"),
    h("code", `/controller ${controller ? `= ${controller.broker}` : "∅"}`),
    servers.some((it) => it.role !== "standalone") && h("span.servers", servers.map(server)),
  );
}

function node(it) {
  const { condition } = it;
  const role = it.isController
    ? `★ ${t("broker.controller")}`
    : it.believesItControls && `☆ ${t("broker.pretender")}`;
  return h(
    ".node",
    wire(condition.cut_from_zookeeper, condition.zookeeper_delay_ms, it.registration),
    h(
      "button.broker",
      {
        ...selectable({ broker: it.id }, it.tone, it.isController && "reigns"),
        "aria-label": t("broker.named", it),
      },
      h("small.role", role),
      h("b", it.id),
      h("span", `${it.mark} ${it.word}`),
      condition.disk_emptied ? h("small.emptied", t("broker.emptied")) : h("small", it.heard),
    ),
    wire(condition.cut_from_peers, condition.peers_delay_ms, condition.process !== "down"),
  );
}

function wire(isCut, delay, isLive) {
  const label = isCut ? h("b", "✂") : delay > 0 && h("small", t("broker.delay", { delay }));
  return h(".wire", { class: [isCut && "cut", !isLive && "dead"] }, label);
}

/** The demo's own producer and consumers. */
function actors() {
  const { producing, readers } = state.scene;
  const topic = state.focus?.topic;
  const order = (action, more) => () => act("demo/clients", { action, topic, ...more });
  const start = () => order("start_traffic", { acks_all: acks === "all" })();
  const onchange = (event) => {
    acks = event.target.value;
    set({});
  };
  const names = Object.keys(readers);
  const may = mayBreak();
  return h(
    ".clients",
    h(
      ".row",
      h("h3", t("live.producer")),
      producing
        ? [
            h("span.flowing", `▶ ${producing}`),
            may && button(t("live.stop_traffic"), order("stop_traffic")),
          ]
        : may && [
            select(
              "acks",
              [
                ["all", "acks=all"],
                ["1", "acks=1"],
              ],
              acks,
              { onchange },
            ),
            button(t("live.start_traffic"), start, { class: "primary" }),
          ],
    ),
    h(
      ".row",
      h("h3", t("live.consumers")),
      may && [
        button("−", order("remove_reader"), {
          "aria-label": t("live.remove_reader"),
          disabled: !names.length,
        }),
        button("+", order("add_reader"), { "aria-label": t("live.add_reader"), disabled: !topic }),
      ],
    ),
    h(
      "ul.readers",
      names.map((name) => reader(name, readers[name])),
    ),
  );
}

function reader(name, { group, partitions }) {
  const share =
    partitions?.map(partitionName).join(" ") ||
    (partitions ? t("live.idle") : t("live.rebalancing"));
  return h("li", h("a", { href: link("group", { name: group }) }, name), h("span", share));
}

/** Other people's clients show only in what they do. */
function clients() {
  const { traffic } = state.vitals;
  const line = ({ name, lag }) =>
    h(
      "li",
      h("a", { href: link("group", { name }) }, foreign(name)),
      t("live.lag", { lag: count(lag) }),
    );
  return h(
    ".clients",
    h(
      ".row",
      h("h3", t("unit.rate", { count: count(traffic.at(-1)?.[1]) })),
      sparkline(traffic.slice(-30)),
    ),
    h("ul.readers", state.groups.list.slice(0, 20).map(line)),
    !state.groups.list.length && hint(t("groups.none")),
  );
}
