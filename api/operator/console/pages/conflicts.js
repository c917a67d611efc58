// The list of conflicts, and the page on which a person decides one.
import { action, byRuleAndNode, confirm, filters, live, pager, redraw, tell } from "../acting.js";
import { get, may, post, session } from "../api.js";
import { badge, conflictLink, empty, facts, field, h, heading, input, link, nodeLink, quiet, reason, rowLink, ruleLink, select, table, when } from "../dom.js";
import { t } from "../words.js";

const PAGE = 50;
const STATES = {
  DETECTED: ["notice", t("Detected")],
  AUTO_ARBITRATING: ["notice", t("Deciding automatically")],
  AWAITING_MANUAL: ["warning", t("Awaits a person")],
  DECIDED: ["notice", t("Decided")],
  NOTIFIED: ["notice", t("Verdict sent")],
  CONFIRMED: ["good", t("Confirmed")],
  EXPIRED: ["plain", t("Verdict expired")],
  CANCELLED: ["plain", t("Cancelled")],
};
const VIEWS = { "": { state: "AWAITING_MANUAL" }, open: { open: true }, closed: { open: false }, all: {} };
const undecided = (conflict) => ["DETECTED", "AWAITING_MANUAL"].includes(conflict.state);
const state = (conflict) => [badge(...STATES[conflict.state]), " ", conflict.overdue && !conflict.closed_at && badge("critical", t("overdue"))];
const why = () => field(t("Reason, for the audit trail"), input("reason", null, { required: true, maxlength: 2000, autofocus: true }));

export function workflowLink(id) {
  const start = session.me.workflows_url;
  return start && h("a", { href: start + encodeURIComponent(id), target: "_blank", rel: "noreferrer" }, "Temporal ↗");
}

export const CONFLICTS = [
  [t("Conflict"), (conflict) => h("strong", conflictLink(conflict.id)), "narrow"],
  [t("Row"), (conflict) => [rowLink(conflict), quiet(ruleLink(conflict.rule))], "name"],
  [t("Node"), (conflict) => nodeLink(conflict.node), "narrow"],
  [t("State"), (conflict) => [state(conflict), " ", reason(conflict.summary)]],
  [t("Opened"), (conflict) => when(conflict.opened_at), "narrow"],
];

const boxes = (selector = "") => [...document.querySelectorAll(`tbody [type=checkbox]${selector}`)];

// Each ticked conflict is sent with the revision that was listed, so one whose evidence has changed since is left alone.
function decideChosen(title, take) {
  return action(title, ["arbiter"], () => {
    const conflicts = Object.fromEntries(boxes(":checked").map(({ name, value }) => [name, Number(value)]));
    const count = Object.keys(conflicts).length;
    if (!count) return tell(t("First tick the conflicts to decide."));
    confirm(title, [h("p", t("Conflicts ticked: {count}.", { count })), why()], async (values) => {
      const result = await post("/v1/conflicts/resolve", { conflicts, take, ...values });
      const skipped = Object.entries(result.skipped).map(([id, text]) => h("div", conflictLink(id), ": ", reason(text)));
      return [t("Conflicts decided: {count}.", { count: result.conflicts.length }), skipped];
    });
  });
}

export async function conflicts(query) {
  const { view = "", ...rest } = query;
  const list = await live(async () => {
    const found = await get("/v1/conflicts", { ...rest, ...VIEWS[view], limit: PAGE });
    const choosing = may("arbiter") && found.some(undecided);
    const all = h("input", { type: "checkbox", "aria-label": t("Tick all"), onchange: () => boxes().forEach((box) => (box.checked = all.checked)) });
    const box = ({ id, revision }) => h("input", { type: "checkbox", name: id, value: revision, "data-key": id, "aria-label": t("Conflict {id}", { id }) });
    const none = empty(view ? t("No conflict matches.") : t("No conflict awaits a person."), t("A conflict opens when both ends change the same row."));
    return [
      choosing && h("div.actions", quiet(t("For those ticked:")), decideChosen(t("Take the ship's row"), "ship"), decideChosen(t("Take the shore's row"), "shore")),
      table([...(choosing ? [[all, (conflict) => undecided(conflict) && box(conflict), "tick"]] : []), ...CONFLICTS], found, none),
      pager(query, "before", found.length === PAGE && found.at(-1).id),
    ];
  });
  const views = { "": t("awaiting a person"), open: t("open"), closed: t("closed"), all: t("all") };
  return [heading(t("Conflicts")), filters(byRuleAndNode(query), field(t("Show"), select("view", view, views))), list];
}

function value(side, column) {
  if (!side?.row) return h("em.quiet", side ? t("no row") : t("not read yet"));
  const text = side.row[column];
  return text === null ? h("em.quiet", "NULL") : text === "" ? h("em.quiet", t("empty")) : h("span.value", text);
}

// With `choosing`, a column that differs has a radio button on each side.
function evidence(conflict, choosing) {
  const others = [["ancestor", t("Before both")], ["merged", t("Merged")], ["verdict", t("Verdict")]].filter(([name]) => conflict[name]);
  const earlier = conflict.earlier.map((_, at) => [at, t("Earlier on {node}", conflict)]);
  const ends = [["ship", t("On {node}", conflict)], ["shore", t("On the shore")], ...earlier, ...others];
  const changers = { ship: t("changed on the ship"), shore: t("changed on the shore"), both: t("changed on both") };
  const head = ([end, title]) => h("th", { scope: "col" }, title, !["ancestor", "merged"].includes(end) && conflict[end]?.writer && quiet(t("written by {writer}", conflict[end]), " ", when(conflict[end].written_at)));
  const row = (column) => {
    const differs = conflict.differing.includes(column);
    const shown = (end) => (end === "merged" && conflict.clashing.includes(column) ? h("em.quiet", t("choose a side")) : value(conflict.earlier[end] ?? conflict[end], column));
    const cell = ([end], at) => h("td", choosing && differs && at < 2 ? h("label", h("input", { type: "radio", name: column, value: end }), shown(end)) : shown(end));
    const changer = Object.hasOwn(conflict.changed_by, column) && quiet(changers[conflict.changed_by[column]]);
    return h(differs ? "tr.differs" : "tr", h("th", { scope: "row" }, column, differs && " ≠", changer, conflict.masked.includes(column) && quiet(t("masked"))), ends.map(cell));
  };
  return h("table.evidence", h("thead", h("tr", h("th", { scope: "col" }, t("Column")), ends.map(head))), h("tbody", conflict.columns.map(row)));
}

function decisions(conflict, choosing) {
  const decide = (title, verb, about, choice) => {
    const act = async (values) => {
      try {
        await post(`/v1/conflicts/${conflict.id}/${verb}`, { revision: conflict.revision, ...choice, ...values });
      } catch (error) {
        if (error.status === 409) redraw();
        throw error;
      }
      return [t("Done."), " ", link("/conflicts", t("Back to the queue"))];
    };
    confirm(title, [about, why()], act);
  };
  const offer = (title, verb, about, choice) => action(title, ["arbiter"], () => decide(title, verb, h("p", about), choice));
  // `take` decides the columns with no ticked button. Each column in `needed` must have a ticked button.
  const mix = (title, take, needed, missing) =>
    action(title, ["arbiter"], () => {
      const columns = Object.fromEntries([...document.querySelectorAll(".evidence :checked")].map(({ name, value }) => [name, value]));
      if (needed.some((name) => !Object.hasOwn(columns, name))) return tell(missing);
      const names = conflict.columns.filter((name) => conflict.differing.includes(name) || Object.hasOwn(conflict.changed_by, name));
      decide(title, "resolve", facts(names.map((name) => [name, value(conflict[Object.hasOwn(columns, name) ? columns[name] : take], name)])), { take, columns });
    });
  const safe = t("The verdict takes effect only if neither row has changed meanwhile.");
  return h(
    "div.actions",
    conflict.ship && conflict.shore && [offer(t("Take the ship's row"), "resolve", safe, { take: "ship" }), offer(t("Take the shore's row"), "resolve", safe, { take: "shore" })],
    conflict.merged && (choosing || !conflict.clashing.length) && mix(t("Take the merge"), "merged", conflict.clashing, t("First choose a side where both ends changed the value.")),
    conflict.can_keep_both && offer(t("Keep both records"), "resolve", t("The ship's record gets a new key, and the rows that refer to it follow. The shore's record stays as it is."), { keep_both: true }),
    choosing && mix(t("Take the chosen values"), "shore", conflict.differing, t("First choose a value in each marked line.")),
    offer(t("Close without a verdict"), "cancel", t("Neither row is changed, so the ends stay different.")),
  );
}

// Each read of the rows is audited, so only the state above them refreshes itself.
export async function conflict(_, id) {
  const found = may("arbiter") ? await get(`/v1/conflicts/${Number(id)}`) : null;
  const choosing = found && undecided(found) && found.ship?.row && found.shore?.row && found.differing.length > 1;
  const standing = await live(async () => {
    const [now] = await get("/v1/conflicts", { before: Number(id) + 1, limit: 1 });
    if (now?.id !== Number(id)) throw new Error(t("There is no such conflict."));
    return [
      heading(t("Conflict {id}", now), state(now), workflowLink(now.workflow)),
      h("p", reason(now.summary)),
      found && found.revision !== now.revision && h("p.failure", t("The rows have changed since this page was opened."), " ", h("button", { onclick: redraw }, t("Look again"))),
      facts([
        [t("Rule"), [ruleLink(now.rule), ` v${now.rule_version}`]],
        [t("Node"), nodeLink(now.node)],
        [t("Key"), rowLink(now)],
        [t("New key of the ship's record"), found?.new_key],
        [t("Opened"), when(now.opened_at)],
        [t("Follows"), conflictLink(now.supersedes)],
        [t("Followed by"), conflictLink(now.superseded_by)],
        [t("Decided by"), now.decided_by],
        [t("Reason"), now.decided_by && now.reason],
      ]),
    ];
  });
  if (!found) return [standing, empty(t("Only an arbiter may see the rows."))];
  const anothers = found.can_keep_both && t("The shore's row is outside this ship's scope, and is probably another ship's record. Taking one side loses the other record.");
  const outside = found.outside_scope && h("p", anothers || t("The shore's row is outside this ship's scope. A verdict that leaves it so deletes it on the ship. One that moves or replaces it leaves the rows that refer to it as they are."));
  const cascades = found.cascades_to.length > 0 && h("p", t("A verdict for no row also deletes the rows that cascade from it, in: {rules}.", { rules: found.cascades_to.join(", ") }));
  return [standing, outside, cascades, evidence(found, choosing), undecided(found) && decisions(found, choosing), quiet(t("The audit trail notes that you have seen these rows."))];
}
