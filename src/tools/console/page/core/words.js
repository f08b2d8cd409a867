// The page's wording, in the reader's language.

import { h } from "./dom.js";
import { own, redraw } from "./state.js";

export const words = { phrases: {}, lessons: [], language: "en" };

export function chooseLanguage(language) {
  words.language = language;
  document.documentElement.lang = language === "zh" ? "zh-Hans" : "en";
  redraw();
}

/** The reader's last choice, or else the browser's. A frame in a slide may have no storage. */
export function preferredLanguage() {
  const codes = navigator.languages.map((it) => it.slice(0, 2));
  const isKnown = (code) => code === "en" || code === "zh";
  return [withStorage((storage) => storage.language), ...codes].find(isKnown) ?? "en";
}

export function rememberLanguage(language) {
  withStorage((storage) => storage.setItem("language", language));
  chooseLanguage(language);
}

function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return undefined;
  }
}

/** A phrase that has come from the console in both languages. */
export const said = (phrase) => phrase[words.language];

function phraseOf(key) {
  const [section, name] = key.split(".");
  return own(words.phrases[section] ?? {}, name);
}

export const has = (key) => Boolean(phraseOf(key));

const fill = (text, facts) => text.replace(/\{([a-z_]+)\}/g, (_, name) => facts[name] ?? "–");

/** The phrase `section.name`, as plain text. */
export const t = (key, facts = {}) => fill(said(phraseOf(key)).replaceAll("`", ""), facts);

/** The same, with what the phrase has between backticks set as code. */
export const rich = (key, facts = {}) => marked(said(phraseOf(key)), (text) => fill(text, facts));

export function marked(text, finish = (piece) => piece) {
  return text
    .split("`")
    .map((piece, index) => (index % 2 ? h("code", finish(piece)) : finish(piece)));
}
