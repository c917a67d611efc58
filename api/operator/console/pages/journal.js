// The lists of what has happened: rejections, alerts and the audit trail.
import { action, byRuleAndNode, confirm, filters, live, pager } from "../acting.js";
import { get, post } from "../api.js";
import { badge, empty, field, h, heading, input, nodeLink, prose, quiet, reason, rowLink, ruleLink, select, table, way, when } from "../dom.js";
import { t, utc } from "../words.js";
import { trouble } from "./problems.js";

const PAGE = 50;

function list(address, query, asked, columns, none, place = "id") {
  return live(async () => {
    const found = await get(address, { ...query, ...asked, limit: PAGE });
    return [table(columns, found, none.cloneNode(true)), pager(query, "before", found.length === PAGE && found.at(-1)[place])];
  });
}

function resend(title, wish) {
  const about = h("p", t("This sends each row as its source has it now. Fix the cause first, or it is rejected again."));
  const act = async () => ((await post("/v1/events/resend", wish)).length ? t("The rows are on their way.") : t("There is nothing to resend."));
  return action(title, ["arbiter"], () => confirm(title, about, act), wish.id);
}

export const resendButton = ({ rule, node, id }) => resend(t("Resend"), { rule, node, id });

export async function rejections(query) {
  const columns = [
    [t("Row"), (event) => [rowLink(event), quiet(ruleLink(event.rule))], "name"],
    [t("Node"), (event) => [nodeLink(event.node), quiet(way(event.direction))], "narrow"],
    [t("Change"), (event) => [t(event.operation), quiet(when(event.committed_at))], "narrow"],
    [t("Rejected because"), (event) => reason(event.reason)],
    [t("Next step"), (event) => (event.resent ? badge("good", t("resent")) : resendButton(event)), "narrow"],
  ];
  const none = empty(t("No rejected change waits."), t("A change is rejected when its target can never take it, such as a value that is too long."));
  return [
    heading(t("Rejections"), h("div.actions", query.rule && resend(t("Resend all of these"), { rule: query.rule, node: query.node }))),
    filters(byRuleAndNode(query), field(t("Show"), select("resent", query.resent, { "": t("not yet resent"), true: t("all") }))),
    await list("/v1/rejections", query, {}, columns, none, "number"),
  ];
}

export async function alerts(query) {
  const columns = [
    [t("Node"), (alert) => nodeLink(alert.node), "narrow"],
    [t("Alert"), trouble],
    [t("Raised"), (alert) => when(alert.raised_at), "narrow"],
    [t("Cleared"), (alert) => when(alert.cleared_at) ?? "–", "narrow"],
  ];
  const none = empty(t("No alerts."), t("An alert opens and clears by itself."));
  return [
    heading(t("Alerts")),
    filters(byRuleAndNode(query), field(t("Show"), select("active", query.active, { "": t("active now"), false: t("cleared") }))),
    await list("/v1/alerts", query, { active: query.active ?? true }, columns, none),
  ];
}

export async function audit(query) {
  const columns = [
    [t("Entry"), (entry) => [entry.id, quiet(utc(entry.at))], "narrow"],
    [t("Who"), (entry) => entry.actor, "narrow"],
    [t("Action"), (entry) => h("code", entry.action), "narrow"],
    [t("What"), (entry) => [entry.subject, quiet(h("span.value", entry.detail))]],
    [t("Where"), (entry) => [entry.node && h("div", nodeLink(entry.node)), ruleLink(entry.rule)], "name"],
  ];
  return [
    heading(t("Audit"), quiet(prose(t("`hawser audit verify` checks that no entry was edited or removed.")))),
    filters(byRuleAndNode(query), field(t("Who"), input("actor", query.actor)), field(t("Action"), input("action", query.action))),
    await list("/v1/audit", query, {}, columns, empty(t("No entry matches."))),
  ];
}
