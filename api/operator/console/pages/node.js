// The page of one node.
import { action, confirm, live } from "../acting.js";
import { get, path, post, search } from "../api.js";
import { badge, empty, facts, h, heading, link, quiet, reason, ruleLink, section, table, way, when } from "../dom.js";
import { duration, number, rate, size, t } from "../words.js";
import { chart } from "./chart.js";
import { linkState, trouble } from "./problems.js";

const TONES = { active: "good", done: "good", blocked: "critical", failed: "critical", paused: "warning" };
const SPANS = [[1, t("hour")], [24, t("day")], [720, t("30 days")]];
const state = (name) => badge(TONES[name] ?? "notice", t(name));

export function eta({ eta }) {
  const [from, to] = eta?.map((moment) => duration((new Date(moment) - Date.now()) / 1000)) ?? [];
  return eta && t("{from} to {to}", { from, to });
}

function flowDetails(flow) {
  const { node, rule, dataset_window: window } = flow;
  const both = (count, bytes) => count > 0 && `${number(count)} (${size(bytes)})`;
  return h(
    "details",
    h("summary", { "data-key": `${rule} ${flow.direction}` }, t("Details")),
    facts([
      [t("Source position"), flow.source_position],
      [t("Consumer offset"), number(flow.consumer_offset)],
      [t("Platform checkpoint"), number(flow.checkpoint)],
      [t("Compressed, estimated"), size(flow.compressed_bytes)],
      [t("In the queue"), size(flow.queue_bytes)],
      [t("Confirmed throughput"), rate(flow.throughput)],
      [t("Oldest business time"), flow.oldest_business_time],
      [t("Newest business time"), flow.newest_business_time],
      [t("Dataset window"), window && `${window.start} – ${window.end}`],
      [t("Outside the window"), both(flow.outside_events, flow.outside_bytes)],
      [t("Applied"), number(flow.applied)],
      [t("Rejected"), flow.rejected > 0 && link(`/rejections${search({ node, rule })}`, number(flow.rejected))],
      [t("Open conflicts"), flow.open_conflicts > 0 && link(`/conflicts${search({ node, rule })}`, number(flow.open_conflicts))],
      [t("Expired by approval"), flow.expired > 0 && number(flow.expired)],
      [t("Merged"), flow.merged > 0 && number(flow.merged)],
      [t("Sampled"), when(flow.as_of)],
    ]),
    quiet(reason(flow.estimate_basis)),
  );
}

const FLOWS = [
  [t("Rule"), (flow) => [ruleLink(flow.rule), ` v${flow.version}`, quiet(way(flow.direction), " · ", t(flow.priority))], "name"],
  [
    t("State"),
    (flow) => [
      state(flow.state),
      " ",
      reason(flow.reason),
      flow.pending_events > 0 && h("div", t("ETA"), ": ", h("strong", eta(flow)), " ", h("span.quiet", reason(flow.eta_basis))),
      flow.last_error && quiet(t("Last error"), ": ", reason(flow.last_error)),
      flowDetails(flow),
    ],
  ],
  [t("Pending"), (flow) => [number(flow.pending_events), flow.pending_events > 0 && quiet(size(flow.pending_bytes))], "figure"],
  [t("Last success"), (flow) => when(flow.last_applied_at) ?? "–", "narrow"],
  [t("Latency P95"), (flow) => (flow.latency_p95 == null ? "–" : `${number(flow.latency_p95)} s`), "figure"],
  [t("Retries"), (flow) => number(flow.retries), "figure"],
];

function steer({ id, state }) {
  const [verb, title] = { running: ["pause", t("Pause")], paused: ["resume", t("Resume")], failed: ["retry", t("Retry")] }[state] ?? [];
  const act = () => post(`/v1/snapshots/${verb}`, { id }).then(() => t("Done."));
  return verb && action(title, ["approver"], () => confirm(title, h("p", t("It keeps its place in the table.")), act), `load ${id}`);
}

function progress({ state, rows_done, rows_total }) {
  const total = state === "done" ? rows_done : Math.max(rows_done, rows_total);
  const bar = h("progress", { max: total || 1, value: state === "done" ? total || 1 : rows_done, "aria-label": t("Progress") });
  return [bar, quiet(`${number(rows_done)} / ${number(total)}`)];
}

const LOADS = [
  [t("Rule"), (load) => [ruleLink(load.rule), quiet(t(load.purpose), " · ", way(load.direction))], "name"],
  [t("State"), (load) => [state(load.state), " ", reason(load.summary), quiet(reason(load.deferred))]],
  [t("Progress"), progress, "narrow"],
  [t("Started"), (load) => [when(load.created_at), " ", steer(load)], "narrow"],
];

function positions(node) {
  return facts([
    [t("Source position"), node.source_position ?? "–"],
    [t("Consumer offset"), number(node.consumer_offset)],
    [t("Platform checkpoint"), number(node.checkpoint)],
    [t("Receive acknowledgement"), number(node.received)],
    [t("Delivery checkpoint"), number(node.delivery_checkpoint)],
    [t("Capture"), [t(node.capture.state), quiet(reason(node.capture.reason))]],
    [t("Last heartbeat"), when(node.last_seen)],
    [t("Ship client"), node.client_version],
    ...Object.entries(node.attributes),
  ]);
}

function limits({ id, settings, paused, settings_pending, queue_bytes, free_disk_bytes }) {
  const [verb, title] = paused ? ["resume", t("Resume transfer")] : ["pause", t("Pause transfer")];
  const act = () => post(path`/v1/nodes/${id}/${verb}`).then(() => t("Done."));
  return [
    facts([
      [t("Up limit"), rate(settings.up_limit) ?? t("none")],
      [t("Down limit"), rate(settings.down_limit) ?? t("none")],
      [t("Transfer window"), settings.transfer_window.length ? `${settings.transfer_window.join(", ")} ${settings.timezone}` : t("always")],
      [t("Warning quota"), size(settings.quota?.warn) ?? t("none")],
      [t("Hard quota"), size(settings.quota?.hard) ?? t("none")],
      [t("In the queue"), size(queue_bytes)],
      [t("Free disk"), size(free_disk_bytes)],
    ]),
    settings_pending && quiet(t("The ship has yet to take these settings.")),
    action(title, ["administrator"], () => confirm(title, h("p", t("This is for both ways. Capture always goes on.")), act)),
  ];
}

const urgency = (flow) => (flow.state === "blocked" ? Number.MAX_SAFE_INTEGER : flow.pending_events);

export function node({ hours = 1 }, name) {
  return live(async () => {
    const [status, samples, loads, alerts] = await Promise.all([
      get("/v1/status", { node: name }),
      get(path`/v1/nodes/${name}/history`, { hours }),
      get("/v1/snapshots", { node: name, limit: 50 }),
      get("/v1/alerts", { node: name, active: true }),
    ]);
    const [own] = status.nodes;
    const span = ([each, title]) => h("a", { href: `#${path`/nodes/${name}`}?hours=${each}`, "aria-current": each === Number(hours) && "true" }, title);
    const recent = loads.filter((load, at) => !load.finished_at || at < 5);
    return [
      heading(name, linkState(own), own.paused && state("paused"), quiet(reason(own.reason)), h("nav.tabs", SPANS.map(span))),
      alerts.length + own.capture.notices.length > 0 && h("div.card", alerts.map(trouble), own.capture.notices.map((notice) => h("p", reason(notice)))),
      h(
        "div.columns",
        chart(t("Backlog, in changes"), samples, "pending_events"),
        chart(t("Throughput, in changes a second"), samples, "changes_per_second"),
        chart(t("Latency P95, in seconds"), samples, "latency_p95"),
      ),
      section(t("Flows"), table(FLOWS, status.flows.toSorted((a, b) => urgency(b) - urgency(a)), empty(t("No rule runs on this node.")))),
      h("div.columns", h("div.card", h("h2", t("Positions")), positions(own)), h("div.card", h("h2", t("Limits")), limits(own))),
      section(t("Loads and verifications"), table(LOADS, recent, empty(t("Nothing has been loaded or verified.")))),
    ];
  });
}
