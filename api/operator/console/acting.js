// Navigation, filters, paging, automatic refresh, and the dialogs and buttons for a person's actions.
import { may, search } from "./api.js";
import { field, form, h, input, link, reason, show } from "./dom.js";
import { t } from "./words.js";

const REFRESH_MS = 4000;
const FOCUSABLE = "a, button, input, summary";

export const route = () => new URL(location.hash.slice(1) || "/", "https://console");
export const redraw = () => dispatchEvent(new Event("hashchange"));

export function go(address) {
  if (location.hash === `#${address}`) redraw();
  else location.hash = address;
}

export const tell = (...text) => show(document.getElementById("notice"), text);
export const failure = (error) => h("p.failure", { role: "alert" }, reason(error.message));

// Builds a list's filter form. The filters are kept in the address, so that a list can be bookmarked and shared.
export function filters(...controls) {
  const element = form("filters", (values) => go(route().pathname + search(values)), controls, h("button", t("Search")));
  element.addEventListener("change", ({ target }) => target.matches("select") && element.requestSubmit());
  return element;
}

export const byRuleAndNode = (query) => [field(t("Rule"), input("rule", query.rule)), field(t("Node"), input("node", query.node))];

// Builds the links to the first and the next page.
// `next` is the value of the parameter `name` for the following page, if there is one.
export function pager(query, name, next) {
  const to = (value, title) => link(route().pathname + search({ ...query, [name]: value }), title);
  return h("nav.pager", query[name] && to(null, t("First page")), next ? to(next, t("Next page")) : null);
}

const identity = (element) => element.dataset.key ?? element.getAttribute("href") ?? element.textContent;

// Replaces an element's content, and leaves the keyboard's focus and the open details where they were.
export function replace(element, content) {
  const alike = (key) => [...element.querySelectorAll(FOCUSABLE)].filter((each) => identity(each) === key);
  const focused = element.contains(document.activeElement) ? identity(document.activeElement) : null;
  const rank = alike(focused).indexOf(document.activeElement);
  const opened = [...element.querySelectorAll("details[open] > summary")].map(identity);
  show(element, content);
  for (const summary of opened.flatMap(alike)) summary.parentElement.open = true;
  alike(focused)[rank]?.focus({ preventScroll: true });
}

// Builds a part of a page that refreshes itself, except while the page is hidden or something in it is ticked or selected.
export async function live(draw) {
  const stale = h("div");
  const part = h("div", await draw());
  const busy = () => document.hidden || part.querySelector(":checked") || (getSelection().type === "Range" && part.contains(getSelection().anchorNode));
  const refresh = async () => {
    if (!part.isConnected) return;
    try {
      const content = busy() ? null : await draw();
      if (content && !busy()) replace(part, content);
      show(stale);
    } catch (error) {
      show(stale, h("p.failure", { role: "alert" }, t("What you see is out of date."), " ", reason(error.message)));
    }
    setTimeout(refresh, REFRESH_MS);
  };
  setTimeout(refresh, REFRESH_MS);
  return [stale, part];
}

// Opens a confirmation dialog. `act` gets the dialog's fields, and returns the notice to show.
export function confirm(title, content, act) {
  const refusal = h("div");
  const button = h("button.primary", title);
  const submit = async (values) => {
    button.disabled = true;
    try {
      tell(await act(values));
      dialog.close();
      redraw();
    } catch (error) {
      show(refusal, failure(error));
      button.disabled = false;
    }
  };
  const back = h("button", { type: "button", onclick: () => dialog.close() }, t("Back"));
  const body = form("asking", submit, h("h2", title), content, refusal, h("div.actions", back, button));
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, body);
  document.body.append(dialog);
  dialog.showModal();
  // The browser scrolls to the first control, which in a long dialog is far below the title and the warnings.
  dialog.scrollTop = 0;
}

// Builds a button that needs one of the roles. For other people it is disabled, and its tooltip names the roles.
export function action(title, roles, onclick, key) {
  const allowed = may(...roles);
  const lack = !allowed && t("Needs the role {role}", { role: roles.map((role) => t(role)).join(" / ") });
  return h("button", { type: "button", disabled: !allowed, title: lack, "data-key": key, onclick }, title);
}
