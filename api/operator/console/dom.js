// The building blocks of every page. A string only ever becomes a text node, never markup.
import { path, search } from "./api.js";
import { ago, said, t, utc } from "./words.js";

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");

function build(element, [first, ...rest]) {
  const attributes = first?.constructor === Object ? first : null;
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(attributes ? rest : [first, rest]));
  return element;
}

// Builds an element, as in h("p.quiet", {title}, ...children). The classes and the attributes are optional.
export function h(kind, ...parts) {
  const [tag, ...classes] = kind.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return build(element, parts);
}

export const svg = (tag, ...parts) => build(document.createElementNS("http://www.w3.org/2000/svg", tag), parts);
export const show = (element, ...children) => element.replaceChildren(...present(children));

export const link = (address, ...children) => h("a", { href: `#${address}` }, children);
export const nodeLink = (node) => (node ? link(path`/nodes/${node}`, node) : t("shore"));
export const ruleLink = (rule) => rule && link(path`/rules/${rule}`, rule);
export const conflictLink = (id) => id && link(`/conflicts/${id}`, t("Conflict {id}", { id }));
export const rowLink = ({ rule, key, node }) => link(`/where${search({ rule, key, node })}`, h("span.value", key));
export const when = (moment) => moment && h("time", { datetime: moment, title: utc(moment) }, ago(moment));
export const badge = (tone, text) => h(`span.badge.${tone}`, text);
export const quiet = (...children) => present(children).length > 0 && h("div.quiet", children);
export const empty = (title, hint) => h("div.empty", h("strong", title), hint && h("p", prose(hint)));
export const section = (title, ...children) => h("section", h("h2", title), children);
export const way = (direction) => ({ up: t("ship → shore"), down: t("shore → ship"), both: t("both ways") })[direction];

// Renders the parts of a sentence that are between backticks as code.
export const prose = (text) => text?.split("`").map((part, at) => (at % 2 ? h("code", part) : part));
export const reason = (text) => prose(said(text));

export function heading(title, ...beside) {
  document.title = `${title} · Hawser`;
  return h("div.heading", h("h1", title), beside);
}

export function facts(pairs) {
  const given = pairs.filter(([, value]) => present([value]).length);
  return h("dl", given.map(([name, value]) => h("div", h("dt", name), h("dd", value))));
}

// Builds a table. A column is [title, function from a row to its cell, class].
// On a phone, each row becomes a card that repeats the titles.
export function table(columns, rows, otherwise) {
  if (!rows.length) return otherwise;
  const cell = (row, [title, value, kind]) => h("td", { class: kind, "data-title": typeof title === "string" && title }, value(row));
  return h(
    "table",
    h("thead", h("tr", columns.map(([title, , kind]) => h("th", { scope: "col", class: kind }, title)))),
    h("tbody", rows.map((row) => h("tr", columns.map((column) => cell(row, column))))),
  );
}

export const field = (title, control) => h("label", h("span", title), control);

export function input(name, value, attributes) {
  return h("input", { name, value, autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...attributes });
}

export function select(name, value, choices) {
  return h("select", { name }, Object.entries(choices).map(([own, title]) => h("option", { value: own, selected: own === value }, title)));
}

export function form(kind, submit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    submit(Object.fromEntries(new FormData(event.target)));
  };
  return h(`form.${kind}`, { onsubmit }, children);
}
