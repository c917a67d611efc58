"""Alerts open and clear by themselves, and reach the webhook and Prometheus."""

import asyncio
import json
import re
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
import trustme
import yaml
from prometheus_client.parser import text_string_to_metric_families

from activities.worker.monitoring import Monitor
from bench.harness.seeding import Scale, seed
from hawser.settings import ShoreSettings
from hawser.store.db.database import Database
from hawser.store.operator import alerting
from tests import ROOT
from tests.integration.harness import programs
from tests.integration.harness.calling import client
from tests.integration.harness.listener import listening
from tests.integration.harness.world import SHIP, SHORE, eventually

MONITORING = ROOT / "infra/monitoring"


def metrics(api):
    """Returns all samples of the API's Prometheus metrics."""
    families = text_string_to_metric_families(api.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def test_a_blocked_rule_and_rejections_raise_alerts_that_show_in_the_metrics_and_then_clear(world):
    world.sync(
        "CREATE TABLE x_t (id INT PRIMARY KEY, n INT)", "CREATE TABLE x_t (id INT PRIMARY KEY, n INT CHECK (n < 9))"
    )
    world.write("INSERT INTO x_t VALUES (1, 1), (2, 99)")
    world.wait()
    world.sql(SHORE, "RENAME TABLE x_t TO x_away")
    world.write("INSERT INTO x_t VALUES (3, 3)")
    blocked, rejections = (
        eventually(lambda kind=kind: world.alerts(kind, "x_t"))[0] for kind in ("rule_blocked", "rejections")
    )
    assert (blocked["node"], blocked["severity"], world.named("x_t") in blocked["message"]) == (SHIP, "critical", True)
    assert "1 change rejected, the last because the target refused the row: it fails a check" in rejections["message"]
    assert rejections["next_step"] in world.hawser("alerts", "list", "--rule", "x_t")
    assert "blocked" in world.hawser("status", "--problems", status=1)
    (waiting,) = world.json("where", "x_t", 3)["events"]
    assert (waiting["label"], waiting["reason"]) == ("received", world.flow()["reason"])

    eventually(lambda: world.flow()["pending_events"] == 1)
    samples = metrics(client(world, "api", world.layout.description()["token"]))
    own = {
        (sample.name, sample.labels.get("result") or sample.labels.get("kind")): sample.value
        for sample in samples
        if sample.labels.get("rule") == world.named("x_t")
    }
    assert own["hawser_rule_results", "applied"] == own["hawser_rule_results", "rejected"] == 1
    assert own["hawser_alerts_active", "rule_blocked"] == own["hawser_rule_version", None] == 1
    assert own["hawser_rule_pending_events", None] == 1
    for name in ("latency_p95_seconds", "last_applied_timestamp_seconds", "checkpoint", "retries"):
        assert own[f"hawser_rule_{name}", None] > 0, name

    world.sql(SHORE, "RENAME TABLE x_away TO x_t")
    world.write("UPDATE x_t SET n = 2 WHERE id = 2")
    world.hawser("events", "resend", "--rule", "x_t")
    eventually(lambda: not world.json("alerts", "list", "--rule", "x_t", "--active"))
    assert {alert["id"] for alert in world.json("alerts", "list", "--rule", "x_t")} == {blocked["id"], rejections["id"]}


@pytest.mark.long
@pytest.mark.light
def test_a_stalled_capture_and_its_expiring_binlog_raise_alerts_on_both_ends(world):
    def active():
        alerts = world.json("alerts", "list", "--active")
        return {(alert["kind"], alert["node"]) for alert in alerts if re.search("capture|binlog", alert["kind"])}

    # MySQL deletes binlog files only when a new one starts, so this loses none.
    sites = SHIP, SHORE
    try:
        for site in sites:
            world.sql(site, "SET GLOBAL binlog_expire_logs_seconds = 50", user="root")
            world.fleet.kill(f"{site}/capture")
        expiring = {("binlog_expiring", SHIP), ("binlog_expiring", None)}
        eventually(lambda: active() == {("capture_stalled", SHIP), ("shore_capture", None), *expiring})
        assert "binlog" in world.ship("status")
        (before,) = world.alerts("shore_capture")
        with world.without("shore/worker"):
            ((ticks,),) = world.inside.postgres("SELECT ticks FROM store_clock")
        eventually(lambda: world.inside.postgres("SELECT ticks FROM store_clock")[0][0] > ticks + 1)
        assert [alert["id"] for alert in world.alerts("shore_capture")] == [before["id"]]
    finally:
        for site in sites:
            world.sql(site, "SET GLOBAL binlog_expire_logs_seconds = DEFAULT", user="root")
    world.fleet.up()
    eventually(lambda: not active())


@pytest.fixture
async def start_monitoring(office, monkeypatch):
    """A function that starts the worker's monitoring, in this process, on the `office` fixture's database."""
    monkeypatch.setattr(alerting, "REVIEW_SECONDS", 0.1)
    tasks = []
    async with Database.open(office.dsn("hawser")) as database:

        def start(**settings):
            tasks.append(asyncio.create_task(Monitor(database, ShoreSettings(**office.settings, **settings)).run()))

        yield start
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def test_the_webhook_is_told_of_a_silent_ship_despite_failures_then_reminded_and_told_when_it_clears(
    office_world, office, start_monitoring
):
    def delivered():
        bodies = (json.loads(body) for body, status in posts if status == 200)
        return [(alert["event"], alert["kind"], alert["node"]) for body in bodies for alert in body["alerts"]]

    office_world.hawser("nodes", "add", "远洋-1")
    office.sql("UPDATE nodes SET token_hash = 'x', last_seen = now() - interval '61 minutes'")
    with listening([500, 429]) as (url, posts):
        for _ in range(2):
            start_monitoring(webhook_url=url, backoff_max_seconds=0.1)
        await asyncio.to_thread(eventually, delivered)
        assert [status for _, status in posts] == [500, 429, 200]
        assert "Silent ship (远洋-1): Last seen" in json.loads(posts[-1][0])["text"]

        for hours in (4, 8):
            due = "SELECT round(extract(epoch FROM tell_at - now()) / 3600) = $1 FROM alerts"
            await asyncio.to_thread(eventually, lambda due=due, hours=hours: office.sql(due, hours)[0][0])
            office.sql("UPDATE alerts SET tell_at = now()" if hours == 4 else "UPDATE nodes SET last_seen = now()")
        await asyncio.to_thread(eventually, lambda: office.sql("SELECT tell_at IS NULL FROM alerts")[0][0])
    assert delivered() == [(event, "silent_ship", "远洋-1") for event in ("opened", "repeated", "cleared")]


async def test_a_certificate_that_is_about_to_expire_alerts_until_it_is_replaced(
    office_world, office, start_monitoring
):
    assert "No problems" in office_world.hawser("status", "--problems")
    certificate, end = office_world.folder / "old.pem", datetime.now(UTC) + timedelta(days=29)
    trustme.CA().issue_cert("127.0.0.1", not_after=end).private_key_and_cert_chain_pem.write_to_path(certificate)
    start_monitoring()
    office.start(dict.fromkeys(("tls_cert_file", "tls_key_file"), certificate))
    await asyncio.to_thread(eventually, lambda: office.sql("SELECT 1 FROM alerts"))
    office.start()
    await asyncio.to_thread(eventually, lambda: office.sql("SELECT cleared_at FROM alerts")[0][0])
    (alert,) = office_world.json("alerts", "list")
    assert (alert["kind"], f"{end:%Y-%m-%d}" in alert["message"]) == ("certificate_expiring", True)


def test_promtool_accepts_the_metrics_the_rules_and_the_dashboards_queries(office, tmp_path):
    def promtool(*arguments, text=None):
        done = subprocess.run([programs.promtool(), *arguments], input=text, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    seed(office, Scale(nodes=30, rules=6, closed_conflicts=0, results=0))
    promtool("check", "metrics", text=office.client().get("/metrics").text)
    promtool("check", "rules", MONITORING / "alerts.yaml")
    promtool("test", "rules", MONITORING / "alerts.test.yaml")
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [
        {"record": f"panel:{panel['id']}", "expr": target["expr"]} for panel in panels for target in panel["targets"]
    ]
    (tmp_path / "panels.yaml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": queries}]}))
    promtool("check", "rules", tmp_path / "panels.yaml")

    office.sql("INSERT INTO streams (node, epoch, name) VALUES ('ship-0001', 1, 'held:office_00')")
    samples = metrics(office.client())
    used = set(re.findall(r"hawser_\w+", repr(queries) + (MONITORING / "alerts.yaml").read_text()))
    assert used <= {sample.name for sample in samples}
    assert [sample for sample in samples if {"node", "rule"} <= sample.labels.keys()] == []
