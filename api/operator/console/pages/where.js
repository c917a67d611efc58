// The page "Where is my row?", which follows one row's changes.
import { failure, filters, live, pager } from "../acting.js";
import { get } from "../api.js";
import { badge, conflictLink, empty, facts, field, h, heading, input, nodeLink, quiet, reason, section, table, way, when } from "../dom.js";
import { number, t } from "../words.js";
import { CONFLICTS, workflowLink } from "./conflicts.js";
import { resendButton } from "./journal.js";
import { eta } from "./node.js";

const LABELS = {
  to_send: ["notice", t("To be sent"), t("It waits on its source for the link.")],
  received: ["notice", t("Received, not yet processed"), t("The target has stored it, and has yet to apply it.")],
  forwarded: ["notice", t("Command created"), t("The shore has made a command of it. That does not mean applied.")],
  applied: ["good", t("Applied"), t("It has taken effect in the target's database.")],
  conflict_recorded: ["plain", t("Conflict recorded"), t("It was not applied, and became evidence of a conflict.")],
  awaiting_verdict: ["warning", t("Conflict awaits a verdict"), t("It was not applied, and its conflict is undecided.")],
  rejected: ["critical", t("Rejected"), t("The target refused it. Fix the cause, then resend the row.")],
  expired: ["plain", t("No longer delivered, by approval"), t("An approved expiry has ended it.")],
};
const label = (name) => badge(...LABELS[name]);

function details(event) {
  return h(
    "details",
    h("summary", { "data-key": event.id }, t("Details")),
    facts([
      [t("Id"), event.id],
      [t("Result"), event.result],
      [t("Rule"), `${event.rule} v${event.rule_version}`],
      [t("Source position"), event.source_position],
      [t("Business time"), event.business_time],
      [t("Finished"), when(event.finished_at)],
      [t("Trace"), event.trace_id],
    ]),
  );
}

const EVENTS = [
  [t("Change"), (event) => [t(event.operation), event.new_key && h("span.value", ` ${event.key} → ${event.new_key}`), quiet(when(event.committed_at))], "narrow"],
  [t("Node"), (event) => [event.node ? nodeLink(event.node) : t("several or none"), quiet(way(event.direction))], "narrow"],
  [t("Where it is"), (event) => [label(event.label), " ", reason(event.reason), " ", conflictLink(event.conflict), details(event)]],
  [t("More"), (event) => [event.label === "rejected" && resendButton(event), " ", workflowLink(event.workflow)], "narrow"],
];

const UNSEEN = [
  [t("Node"), (flow) => nodeLink(flow.node), "narrow"],
  [t("Where it may be"), (flow) => [label("to_send"), " ", reason(flow.reason), flow.eta && h("div", t("ETA"), ": ", eta(flow))]],
  [t("Pending, as last reported"), (flow) => number(flow.pending_events), "figure"],
];

async function answer(query) {
  const { events, conflicts, unseen, more_unseen, next_page } = await get("/v1/whereabouts", query);
  const none = empty(t("The shore has seen no change of this key."), !unseen.length && t("Check the key's spelling, and that the rule's filter selects the row. A row that came with an initial load has no change."));
  return [
    section(t("Changes and commands, newest first"), table(EVENTS, events, none), pager(query, "page", next_page)),
    conflicts.length > 0 && section(t("Conflicts"), table(CONFLICTS, conflicts)),
    unseen.length > 0 &&
      section(
        t("A change may still be on board"),
        h("p", t("The shore cannot see the keys that a ship has yet to send. These ships have a backlog, or cannot report one.")),
        table(UNSEEN, unseen),
        more_unseen > 0 && quiet(t("{count} more. Name a node to see it.", { count: number(more_unseen) })),
      ),
  ];
}

export async function where(query) {
  const asked = query.rule && query.key;
  const [rules, found] = await Promise.all([get("/v1/rules"), asked && live(() => answer(query)).catch(failure)]);
  return [
    heading(t("Where is my row?")),
    filters(
      field(t("Rule"), input("rule", query.rule, { required: true, list: "rules", autofocus: !asked })),
      h("datalist", { id: "rules" }, rules.map(({ name, table }) => h("option", { value: name }, table))),
      field(t("Key"), input("key", query.key, { required: true })),
      field(t("Node, if you know it"), input("node", query.node)),
    ),
    quiet(t("The key is the primary key's values, in order, with commas between: ship-1,42")),
    found || section(t("A change is in one of eight places"), facts(Object.entries(LABELS).map(([name, [, , meaning]]) => [label(name), meaning]))),
  ];
}
