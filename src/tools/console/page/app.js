// The frame around every view, and the start of the page.

import { get } from "./core/api.js";
import { h, patch } from "./core/dom.js";
import { count } from "./core/format.js";
import { showPicture } from "./core/picture.js";
import { showMoment } from "./core/player.js";
import { isSaved, link, onRedraw, redraw, route, set, state } from "./core/state.js";
import { follow, unpack } from "./core/stream.js";
import {
  chooseLanguage,
  preferredLanguage,
  rememberLanguage,
  said,
  t,
  words,
} from "./core/words.js";
import { live } from "./live/index.js";
import { onKey } from "./live/player.js";
import { brokers } from "./views/brokers.js";
import { classroom } from "./views/class.js";
import { group, groups } from "./views/groups.js";
import { lessons } from "./views/lessons.js";
import { login, redeemLink } from "./views/login.js";
import { messages } from "./views/messages.js";
import { segments } from "./views/segments.js";
import { topic } from "./views/topic.js";
import { topics } from "./views/topics.js";
import { znodes } from "./views/znodes.js";
import { button, hint, pill } from "./widgets/basics.js";

const TABS = { live, lessons, class: classroom, brokers, topics, messages, groups, znodes };
const VIEWS = new Map(Object.entries({ ...TABS, topic, segments, group }));
const TAB_OF = { topic: "topics", segments: "topics", group: "groups" };

let [drawnTime, drawnStop] = [null, null];
const ICON = document.querySelector("link[rel=icon]").href;

/** A saved page has only the live view, since the others ask the console. */
const viewName = () => (!isSaved() && VIEWS.has(route().view) ? route().view : "live");

function frame() {
  const [place, name] = [route(), viewName()];
  const isReady = state.session && state.layout;
  const waiting = () => (state.session ? hint(t("frame.loading")) : login());
  return [
    h(
      "header.top",
      h("a.brand", { href: link("live") }, h("img", { src: ICON, alt: "" }), "zurau"),
      h(
        "nav",
        { hidden: isSaved() },
        state.session && Object.keys(TABS).map((it) => tab(it, TAB_OF[name] ?? name)),
      ),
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
  if (name === "class" && !state.session.role) return null;
  return h("a", { href: link(name), "aria-current": name === current && "page" }, t(`tab.${name}`));
}

function language(code, label) {
  return button(label, () => rememberLanguage(code), {
    "aria-pressed": `${words.language === code}`,
  });
}

function status() {
  const { controller } = state.layout;
  const { tally } = state.scene;
  const counts = tally && { acknowledged: count(tally.acknowledged), lost: count(tally.lost) };
  return [
    state.session.read_only && pill("plain", isSaved() ? t("frame.saved") : t("frame.read_only")),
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
  if (trouble) return h("p", h("b", t("frame.no_zookeeper")), ` (${said(trouble)})`);
  if (!Object.keys(brokers).length) return h("p", h("b", t("frame.no_brokers")));
  const isListening = Object.values(brokers).some((it) => it.address);
  return !isListening && h("p", h("b", t("frame.no_listener", state.session)));
}

/** Lists that grow at their end stay scrolled to it, unless the reader has scrolled away. */
function noteScrolling({ target: list }) {
  const rest =
    list.dataset?.follow === "right"
      ? list.scrollWidth - list.scrollLeft - list.clientWidth
      : list.scrollHeight - list.scrollTop - list.clientHeight;
  list.isScrolledAway = rest > 8;
}

function paint() {
  const isLiveView = viewName() === "live";
  // The login form asks the console, which a rewound page does not.
  showMoment(isLiveView && Boolean(state.session));
  const partition = state.session && state.layout && showPicture();
  if (!isSaved()) follow(isLiveView && partition);
  patch(document.querySelector("#app"), frame());
  // A reader who moves in time wants to see where that has led.
  const hasMoved = state.shownTime !== drawnTime || state.stop !== drawnStop;
  [drawnTime, drawnStop] = [state.shownTime, state.stop];
  for (const list of document.querySelectorAll("[data-follow]")) {
    if (list.isScrolledAway && !hasMoved) continue;
    list[list.dataset.follow === "right" ? "scrollLeft" : "scrollTop"] = 1e9;
  }
}

const saved = document.querySelector("#recording");
const [vocabulary, session] = saved
  ? [await unpack(saved), { demo: true, read_only: true, saved: true }]
  : await Promise.all([get("words"), get("session")]);
Object.assign(words, vocabulary);
onRedraw(paint);
chooseLanguage(preferredLanguage());
set({ session });
addEventListener("hashchange", redeemLink);
addEventListener("resize", redraw);
addEventListener("scroll", noteScrolling, { capture: true });
addEventListener("keydown", onKey);
addEventListener("hashchange", redraw);
addEventListener("keydown", (event) => event.key === "Escape" && set({ selected: null }));
document.addEventListener("visibilitychange", paint);
// Ages and charts move on even when nothing else does.
setInterval(redraw, 1000);
await redeemLink();
