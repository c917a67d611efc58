// The list of rules, and the page of one rule.
import { action, confirm, live, pager } from "../acting.js";
import { get, path, post } from "../api.js";
import { badge, empty, facts, h, heading, nodeLink, quiet, reason, ruleLink, section, table, way, when } from "../dom.js";
import { number, t } from "../words.js";

const PAGE = 100;
const TONES = { published: "good", active: "good", draft: "warning", approved: "notice", waiting: "notice", refused: "critical" };
const state = (name) => badge(TONES[name] ?? "plain", t(name));
const version = (value) => (value ? `v${value}` : "–");

export async function rules(query) {
  const [found, proposals] = await Promise.all([get("/v1/rules", { after: query.after, limit: PAGE }), get("/v1/proposals", { limit: PAGE })]);
  const columns = [
    [t("Rule"), (rule) => h("strong", ruleLink(rule.name))],
    [t("Table"), (rule) => rule.table],
    [t("Direction"), (rule) => way(rule.direction)],
    [t("Priority"), (rule) => t(rule.priority)],
    [t("Published"), (rule) => version(rule.published_version)],
    [t("Latest"), (rule) => [version(rule.version), " ", state(rule.state)]],
  ];
  const none = empty(t("No rules yet."), t("Write a file with `hawser rules draft TABLE`, and store it with `hawser rules apply FILE`."));
  return [
    heading(t("Rules")),
    proposals.length > 0 && section(t("Files that wait to be published"), proposals.map(proposalCard)),
    table(columns, found, none),
    pager(query, "after", found.length === PAGE && found.at(-1).name),
  ];
}

const sensitiveColumns = (names) => names?.length > 0 && h("p.failure", t("It syncs sensitive columns: {names}", { names: names.join(", ") }));
const warnings = (problems) => problems.map((problem) => h("p.failure", h("strong", problem.rule), " ", reason(problem.message)));

// Builds all that one approval of a stored file covers. A new rule is shown whole, and a changed one by its differences.
function proposedChanges(proposal) {
  const retired = Object.keys(proposal.versions).filter((name) => proposal.versions[name] === null);
  return [
    warnings(proposal.warnings),
    retired.length > 0 && h("p.failure", t("It retires these rules: {names}", { names: retired.join(", ") })),
    proposal.rules.map((rule) => [
      h("p", h("strong", `${rule.name} v${rule.version}`)),
      sensitiveColumns(rule.sensitive),
      differences(rule.differences) || h("pre", rule.text),
      rule.consequences.map((each) => h("p", reason(each))),
    ]),
  ];
}

function proposalCard(proposal) {
  const title = t("Proposal {id}", { id: proposal.id });
  const button = (label, roles, verb) => {
    const act = () => post(path`/v1/proposals/${proposal.id}/${verb}`).then(() => t("Done."));
    return action(label, roles, () => confirm(label, [h("p", h("strong", title)), proposedChanges(proposal)], act), `${verb} proposal ${proposal.id}`);
  };
  const buttons = [
    !proposal.approver && button(t("Approve all"), ["approver"], "approve"),
    button(t("Publish all"), proposal.approver ? ["author", "approver"] : ["approver"], "publish"),
  ];
  return h(
    "div.card",
    h("div.heading", h("h3", title), state(proposal.approver ? "approved" : "draft"), h("div.actions", buttons)),
    facts([[t("Author"), proposal.author], [t("Approver"), proposal.approver], [t("Stored"), when(proposal.created_at)]]),
    h("details", h("summary", { "data-key": `proposal ${proposal.id}` }, t("What it changes")), proposedChanges(proposal)),
  );
}

function differences(lines) {
  const tone = (line) => ({ "+": "added", "-": "removed" })[line[0]] ?? "changed";
  return lines.length > 0 && h("pre", lines.map((line) => h(`div.${tone(line)}`, line)));
}

function actions(rule, own) {
  const button = (title, roles, verb, ...about) => {
    const act = async () => {
      const { consequences = [] } = await post(path`/v1/rules/${rule.name}/${verb}`, { version: own.version });
      return [t("Done."), " ", verb !== "approve" && consequences.map((each) => [reason(each), " "])];
    };
    const content = [h("p", h("strong", `${rule.name} v${own.version}`)), about];
    return action(title, roles, () => confirm(title, content, act), `${verb} ${own.version}`);
  };
  const sensitive = sensitiveColumns(own.definition.sensitive);
  const effects = [sensitive, warnings(rule.warnings), differences(rule.differences) || h("pre", own.text), rule.consequences.map((each) => h("p", reason(each)))];
  if (own.state === "published") return null;
  if (own.version === rule.version) {
    return [
      own.state === "draft" && button(t("Approve"), ["approver"], "approve", effects),
      button(t("Publish"), own.approver ? ["author", "approver"] : ["approver"], "publish", effects),
    ];
  }
  return own.state === "retired" && button(t("Roll back to this"), ["approver"], "rollback", sensitive, h("pre", own.text));
}

function versionCard(rule, own) {
  return h(
    "div.card",
    h("div.heading", h("h3", version(own.version)), state(own.state), h("div.actions", actions(rule, own))),
    facts([[t("Author"), own.author], [t("Approver"), own.approver], [t("Stored"), when(own.created_at)]]),
    own.version === rule.version && warnings(rule.warnings),
    differences(own.differences),
    h("details", h("summary", { "data-key": own.version }, t("The whole rule")), h("pre", own.text)),
  );
}

const ROLLOUT = [
  [t("Node"), (entry) => nodeLink(entry.node), "name"],
  [t("Runs"), (entry) => version(entry.active_version), "narrow"],
  [t("State"), (entry) => [state(entry.state), " ", reason(entry.reason), entry.problems.map((problem) => quiet(problem.message))]],
];

export function rule(query, name) {
  return live(async () => {
    const [found, behind] = await Promise.all([
      get(path`/v1/rules/${name}`),
      get(path`/v1/rules/${name}/rollout`, { behind: true, after: query.after, limit: PAGE }),
    ]);
    const { active = 0, waiting = 0, refused = 0 } = found.rollout;
    const total = active + waiting + refused;
    const counts = t("{active} of {total} nodes run the published version.", { active: number(active), total: number(total) });
    return [
      heading(name, quiet(found.table, " · ", way(found.direction), " · ", t(found.priority))),
      section(t("Versions"), found.versions.toReversed().map((own) => versionCard(found, own))),
      section(
        t("Rollout"),
        total ? h("p", h("progress", { max: total, value: active, "aria-label": t("Rollout") }), " ", counts) : empty(t("It is published for no node.")),
        table(ROLLOUT, behind),
        pager(query, "after", behind.length === PAGE && behind.at(-1).node),
      ),
    ];
  });
}
