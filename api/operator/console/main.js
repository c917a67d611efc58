// Draws the frame around every page, and routes an address to its page.
import { failure, redraw, route, tell } from "./acting.js";
import { get, post, session } from "./api.js";
import { empty, h, heading, show } from "./dom.js";
import { conflict, conflicts } from "./pages/conflicts.js";
import { fleet } from "./pages/fleet.js";
import { alerts, audit, rejections } from "./pages/journal.js";
import { node } from "./pages/node.js";
import { rule, rules } from "./pages/rules.js";
import { signIn } from "./pages/sign-in.js";
import { where } from "./pages/where.js";
import { language, t } from "./words.js";

// Each section has a title, a page that lists its entries, and perhaps a page for one entry.
const SECTIONS = new Map([
  ["nodes", [t("Fleet"), fleet, node]],
  ["where", [t("Where is my row?"), where]],
  ["conflicts", [t("Conflicts"), conflicts, conflict]],
  ["rejections", [t("Rejections"), rejections]],
  ["rules", [t("Rules"), rules, rule]],
  ["alerts", [t("Alerts"), alerts]],
  ["audit", [t("Audit"), audit]],
]);
const main = document.querySelector("main");
let visits = 0;
let shownPath = null;

function switchLanguage() {
  localStorage.setItem("language", language === "en" ? "zh-CN" : "en");
  location.reload();
}

async function signOut() {
  try {
    await post("/v1/sign-out");
    session.me = null;
    redraw();
  } catch (error) {
    tell(failure(error));
  }
}

function header(current) {
  const entry = ([name, [title]]) => h("a", { href: `#/${name}`, "aria-current": name === current && "page" }, title);
  return [
    h("button.skip", { onclick: () => main.focus() }, t("Skip to the content")),
    h("a.brand", { href: "#/" }, h("img", { src: "icon.svg", alt: "" }), "Hawser"),
    session.me && h("nav", [...SECTIONS].map(entry)),
    h(
      "div.person",
      session.me && h("span", { title: session.me.roles.map((role) => t(role)).join(", ") }, session.me.name),
      h("button", { onclick: switchLanguage, lang: language === "en" ? "zh-CN" : "en" }, language === "en" ? "中文" : "English"),
      session.me && h("button", { onclick: signOut }, t("Sign out")),
    ),
  ];
}

async function content(section, name, query) {
  if (section === "sign-in") return signIn(query.code);
  try {
    session.me ??= await get("/v1/me");
    const page = SECTIONS.get(section)?.[name ? 2 : 1];
    return page ? await page(query, name && decodeURIComponent(name)) : [heading(t("Not found")), empty(t("There is no such page."))];
  } catch (error) {
    return error.status === 401 ? signIn() : [heading(t("This page cannot be shown")), failure(error)];
  }
}

async function visit(event) {
  const own = ++visits;
  const { pathname, searchParams } = route();
  const [, first, name] = pathname.split("/");
  const section = first || "nodes";
  if (event?.oldURL) tell();
  main.ariaBusy = "true";
  const page = await content(section, name, Object.fromEntries(searchParams));
  if (own !== visits) return;
  const field = pathname === shownPath && document.activeElement.name;
  show(document.querySelector("header"), header(section));
  show(main, page);
  main.ariaBusy = "false";
  const kept = field && main.querySelector(`.filters [name="${CSS.escape(field)}"]`);
  (kept || main.querySelector("[autofocus]") || main).focus({ preventScroll: true });
  if (event?.oldURL) scrollTo(0, 0);
  shownPath = pathname;
}

document.documentElement.lang = language;
addEventListener("hashchange", visit);
visit();
