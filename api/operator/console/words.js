// Translates the console's labels and the shore's sentences, and formats figures, in the reader's language.
export const language = localStorage.getItem("language") ?? (navigator.language.startsWith("zh") ? "zh-CN" : "en");
const catalog = language === "en" ? {} : await (await fetch("zh.json")).json();
const words = new Map(Object.entries(catalog.words ?? {}));

const fill = (text, value) => text.replace(/\{(\w+)\}/g, (_, name) => value(name));

export function t(text, values) {
  const own = words.get(text) ?? text;
  return values ? fill(own, (name) => values[name]) : own;
}

// In a pattern, {n}, {m} and {k} are numbers, a {Capitalised} part is itself translated, and (s) is a plural.
const patterns = Object.entries(catalog.sentences ?? {}).map(([english, own]) => {
  const escaped = english.replace(/[.*+?^$()|[\]\\]/g, "\\$&").replaceAll("\\(s\\)", "s?");
  return [new RegExp(`^${fill(escaped, (name) => `(?<${name}>${name.length === 1 ? "[\\d,.]+" : ".+?"})`)}$`), own];
});

function sentence(text) {
  for (const [pattern, own] of patterns) {
    const match = pattern.exec(text);
    if (match) return fill(own, (name) => (/^[A-Z]/.test(name) ? sentence(match.groups[name]) : match.groups[name]));
  }
  return text;
}

// Translates a text from the shore, sentence by sentence. A sentence that the catalog lacks stays English.
export function said(text) {
  return text && patterns.length ? text.split(/(?<=[.?]) (?=\S)/).map(sentence).join(" ") : text;
}

export const number = (value) => value?.toLocaleString(language, { maximumFractionDigits: 1 });

export function size(bytes) {
  if (bytes == null) return null;
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${number(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const rate = (bytes) => (bytes == null ? null : `${size(bytes)}/s`);

function inUnits(seconds) {
  const [unit, length] = [["day", 86400], ["hour", 3600], ["minute", 60]].find(([, each]) => Math.abs(seconds) >= 2 * each) ?? ["second", 1];
  return [Math.round(seconds / length), unit];
}

export function duration(seconds) {
  const [amount, unit] = inUnits(Math.max(0, seconds));
  return amount.toLocaleString(language, { style: "unit", unit, unitDisplay: "long" });
}

export function ago(moment) {
  const seconds = (Date.now() - new Date(moment)) / 1000;
  return seconds < 5 ? t("just now") : t("{time} ago", { time: duration(seconds) });
}

export const utc = (moment) => `${new Date(moment).toISOString().slice(0, 19).replace("T", " ")} UTC`;
