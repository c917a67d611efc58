// The list of the fleet's nodes.
import { filters, live, pager, replace } from "../acting.js";
import { get, search } from "../api.js";
import { empty, field, h, heading, input, link, nodeLink, quiet, select, table, when } from "../dom.js";
import { number, t } from "../words.js";
import { linkState, trouble } from "./problems.js";

const PAGE = 50;

function tile(address, figure, title, alarming) {
  return h("a", { href: `#${address}`, class: alarming ? "tile alarming" : "tile" }, h("strong", figure), title);
}

function troubles({ id, troubles, more_troubles }) {
  if (!troubles.length) return quiet(t("Nothing is wrong."));
  return [troubles.map(trouble), more_troubles > 0 && link(`/alerts${search({ node: id })}`, t("{count} more", { count: more_troubles }))];
}

export async function fleet(query) {
  const totals = h("div.tiles");
  const list = await live(async () => {
    const found = await get("/v1/fleet", { ...query, limit: PAGE });
    const next = Number(query.offset ?? 0) + PAGE;
    const columns = [
      [t("Node"), (node) => [h("strong", nodeLink(node.id)), quiet(Object.values(node.attributes).join(" · "))], "name"],
      [t("Link"), (node) => [linkState(node), quiet(when(node.last_seen))], "narrow"],
      [t("Problems and next steps"), troubles],
      [t("Pending up"), (node) => number(node.pending_up), "figure"],
      [t("Pending down"), (node) => number(node.pending_down), "figure"],
    ];
    const none = found.total
      ? empty(query.show === "problems" && !query.search ? t("No node has a problem.") : t("No node matches."))
      : empty(t("No nodes yet."), t("Add one with `hawser nodes add NAME`."));
    replace(totals, [
      tile("/nodes?show=problems", number(found.with_problems), t("with problems"), found.with_problems),
      tile("/conflicts", number(found.awaiting_conflicts), t("conflicts to decide"), found.awaiting_conflicts),
      tile("/nodes?show=offline", number(found.total - found.online), t("offline")),
      tile("/nodes", number(found.total), t("in the fleet")),
    ]);
    return [
      found.shore.length > 0 && h("div.card", h("h2", t("On the shore")), found.shore.map(trouble)),
      table(columns, found.nodes, none),
      pager(query, "offset", next < found.matching && next),
    ];
  });
  return [
    heading(t("Fleet"), quiet(t("Problems first. This page updates by itself."))),
    totals,
    filters(
      field(t("Name or attribute"), input("search", query.search, { type: "search" })),
      field(t("Show"), select("show", query.show, { "": t("all"), problems: t("with problems"), offline: t("offline") })),
    ),
    list,
  ];
}
