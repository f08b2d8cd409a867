// The frame around every view, and the start of the page.

import { get } from "./core/api.js";
import { h, patch } from "./core/dom.js";
import { count } from "./core/format.js";
import { link, onRedraw, redraw, route, set, state } from "./core/state.js";
import { follow } from "./core/stream.js";
import { chooseLanguage, t, words } from "./core/words.js";
import { live } from "./live/index.js";
import { brokers } from "./views/brokers.js";
import { group, groups } from "./views/groups.js";
import { lessons } from "./views/lessons.js";
import { login, redeemLink } from "./views/login.js";
import { messages } from "./views/messages.js";
import { segments } from "./views/segments.js";
import { topic } from "./views/topic.js";
import { topics } from "./views/topics.js";
import { znodes } from "./views/znodes.js";
import { button, hint, pill } from "./widgets/basics.js";

const TABS = { live, lessons, brokers, topics, messages, groups, znodes };
const VIEWS = new Map(Object.entries({ ...TABS, topic, segments, group }));
const TAB_OF = { topic: "topics", segments: "topics", group: "groups" };

function frame() {
  const place = route();
  const name = VIEWS.has(place.view) ? place.view : "live";
  const isReady = state.session && state.layout;
  const waiting = () => (state.session ? hint(t("frame.loading")) : login());
  return [
    h(
      "header.top",
      h("a.brand", { href: link("live") }, h("img", { src: "icon.svg", alt: "" }), "zurau"),
      h("nav", state.session && Object.keys(TABS).map((it) => tab(it, TAB_OF[name] ?? name))),
      h(".status", isReady && status()),
      h(".languages", language("en", "EN"), language("zh", "中文")),
    ),
    h(".banners", { role: "alert" }, isReady && banner()),
    h(
      "main",
      { class: isReady && `view-${name}`, "data-key": name },
      isReady ? VIEWS.get(name)(place) : waiting(),
    ),
    h(
      ".notices",
      { role: "status" },
      state.notice && h("p", { class: state.notice.tone }, state.notice.text),
    ),
  ];
}

function tab(name, current) {
  return h("a", { href: link(name), "aria-current": name === current && "page" }, t(`tab.${name}`));
}

function language(code, label) {
  return button(label, () => chooseLanguage(code), {
    "aria-pressed": `${words.language === code}`,
  });
}

function status() {
  const { controller } = state.layout;
  const { tally } = state.scene;
  const counts = tally && { acknowledged: count(tally.acknowledged), lost: count(tally.lost) };
  return [
    state.session.read_only && pill("plain", t("frame.read_only")),
    controller
      ? pill("gold", "★ ", t("frame.controller", controller))
      : pill("bad", t("frame.no_controller")),
    tally && pill(tally.lost ? "bad" : "good", t("frame.tally", counts)),
  ];
}

/** What the page cannot see. */
function banner() {
  const { trouble, brokers } = state.layout;
  if (state.disconnected) return h("p", h("b", t("frame.disconnected")));
  if (trouble) return h("p", h("b", t("frame.no_zookeeper")), ` (${trouble})`);
  if (!Object.keys(brokers).length) return h("p", h("b", t("frame.no_brokers")));
  const isListening = Object.values(brokers).some((it) => it.address);
  return !isListening && h("p", h("b", t("frame.no_listener", state.session)));
}

/** Lists that grow at their end stay scrolled to it, unless the reader has scrolled away. */
function paint() {
  follow();
  const followers = () => [...document.querySelectorAll("[data-follow]")];
  const isAway = (it) =>
    it.dataset.follow === "right"
      ? it.scrollWidth - it.scrollLeft - it.clientWidth > 8
      : it.scrollHeight - it.scrollTop - it.clientHeight > 8;
  const left = followers().filter(isAway);
  patch(document.querySelector("#app"), frame());
  for (const list of followers().filter((it) => !left.includes(it))) {
    list[list.dataset.follow === "right" ? "scrollLeft" : "scrollTop"] = 1e9;
  }
}

const [vocabulary, session] = await Promise.all([get("words"), get("session")]);
Object.assign(words, vocabulary);
onRedraw(paint);
chooseLanguage(localStorage.language ?? (navigator.language.startsWith("zh") ? "zh" : "en"));
set({ session });
addEventListener("hashchange", redeemLink);
addEventListener("hashchange", redraw);
addEventListener("keydown", (event) => event.key === "Escape" && set({ selected: null }));
document.addEventListener("visibilitychange", paint);
// Ages and charts move on even when nothing else does.
setInterval(redraw, 1000);
await redeemLink();
