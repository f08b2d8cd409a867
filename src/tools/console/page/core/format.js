// Numbers, sizes and times as people read them.

import { t } from "./words.js";

const whole = new Intl.NumberFormat("en");
const rounded = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

export const count = (value) => (typeof value === "number" ? whole.format(value) : "–");

export function bytes(value) {
  if (typeof value !== "number") return "–";
  const power = Math.min(Math.floor(Math.log2(value || 1) / 10), UNITS.length - 1);
  return `${power ? rounded.format(value / 1024 ** power) : value} ${UNITS[power]}`;
}

export function age(ms) {
  const seconds = Math.max(0, Math.round(ms / 1000));
  if (seconds < 120) return t("unit.seconds", { count: seconds });
  if (seconds < 7200) return t("unit.minutes", { count: Math.round(seconds / 60) });
  return t("unit.hours", { count: Math.round(seconds / 3600) });
}

/** Swedish writes dates and times in the order of ISO 8601. */
export const clock = (ms) => new Date(ms).toLocaleTimeString("sv");

const thousandths = (ms) => String(ms % 1000).padStart(3, "0");

export const instant = (ms) => `${clock(ms)}.${thousandths(ms)}`;

export const moment = (ms) =>
  ms < 0 ? "–" : `${new Date(ms).toLocaleString("sv")}.${thousandths(ms)}`;

export const list = (items) => `[${items.join(", ")}]`;

export const sum = (values) => values.reduce((total, value) => total + value, 0);
