"""A site's MySQL accounts, the checks of `doctor`, and a capture that stops delivering."""

import asyncio
import json
from urllib.parse import quote

import httpx
import pymysql
import pytest

from hawser.core.base.errors import HawserError
from hawser.site.capture import kafka, preflight
from hawser.site.capture.connect import ConnectClient
from hawser.site.mysql.connection import MySQLPool
from tests.integration.harness.world import OTHER_SHIP, SHIP, SHORE, eventually


def dsn(world, site, user):
    password = quote(world.layout.secret(f"{site}/{user}"), safe="")
    return f"mysql://{user}:{password}@127.0.0.1:{world.layout.port(f'{site}/mysql')}"


def complaints(findings):
    """Returns the findings of `doctor` that are not "ok", by the name of their check."""
    return {finding["check"]: finding for finding in findings if finding["level"] != "ok"}


def test_hawsers_accounts_can_do_no_more_than_they_need(world):
    world.create("CREATE TABLE x_t (id INT PRIMARY KEY)")
    never = ["DROP TABLE x_t", "CREATE TABLE x_u (id INT)", "LOCK TABLES x_t READ", "SELECT * FROM mysql.user"]
    never += ["CREATE USER x_user", "SET GLOBAL sync_binlog = 0", "DROP TABLE hawser.ledger"]
    for site in (SHORE, SHIP):
        for user in ("hawser", "hawser_capture"):
            writes = [] if user == "hawser" else ["INSERT INTO x_t VALUES (1)"]
            for sql in (*never, *writes):
                with pytest.raises(pymysql.OperationalError, match="denied"):
                    world.sql(site, sql, user=user)
    assert "hawser" not in [name for (name,) in world.write("SHOW DATABASES")]


def test_the_options_of_a_mysql_url_turn_tls_off_or_verify_the_certificate(world):
    def refusal(options, status):
        findings = world.json("doctor", "--mysql", f"{dsn(world, SHIP, 'hawser')}?{options}", status=status)
        return complaints(findings).get("mysql", {}).get("message", "")

    # This empties MySQL's cache of passwords, as a restart does.
    world.sql(SHIP, "FLUSH PRIVILEGES", user="root")
    assert refusal("ssl=off", None) == ""
    authority = quote(str(world.layout.folder / SHIP / "mysql/data/ca.pem"))
    assert "CERTIFICATE_VERIFY_FAILED" in refusal(f"ssl_ca={authority}", 1)
    assert refusal(f"ssl_ca={authority}&ssl_check_host=off", None) == ""
    assert "CERTIFICATE_VERIFY_FAILED" in refusal(f"ssl_ca={quote(str(world.layout.ca_file))}&ssl_check_host=off", 1)


def test_doctor_passes_a_correctly_configured_site(world):
    for findings in (world.json("doctor"), json.loads(world.ship("doctor", "--json"))):
        assert set(complaints(findings)) <= {"triggers", "engines", "xa"}
        assert {"kafka", "capture", "binlog_format", "schema"} <= {finding["check"] for finding in findings}


@pytest.mark.parametrize(
    ("name", "value", "status"),
    [
        ("binlog_format", "'MIXED'", 1),
        ("binlog_row_image", "'MINIMAL'", 1),
        ("binlog_row_value_options", "'PARTIAL_JSON'", 1),
        ("binlog_transaction_compression", "ON", 1),
        ("binlog_expire_logs_seconds", 86400, 0),
        ("sync_binlog", 0, 0),
    ],
)
def test_doctor_finds_a_wrong_setting_and_its_fix_cures_it(world, name, value, status):
    # The client is stopped, so that no marker is logged under the wrong setting.
    world.fleet.kill(f"{OTHER_SHIP}/client")
    doctor = ("doctor", "--mysql", dsn(world, OTHER_SHIP, "root"))
    world.sql(OTHER_SHIP, f"SET GLOBAL {name} = {value}", user="root")
    try:
        fix = complaints(world.json(*doctor, status=status))[name]["fix"]
        world.sql(OTHER_SHIP, fix.partition(";")[0], user="root")
        assert name not in complaints(world.json(*doctor))
    finally:
        world.sql(OTHER_SHIP, f"SET GLOBAL {name} = DEFAULT", user="root")


async def test_doctor_does_not_take_the_retention_of_amazon_rds_from_its_variables(world):
    pool = MySQLPool(dsn(world, SHIP, "hawser"))
    async with pool.connection() as mysql:
        own, rds = [
            await preflight._check_retention(mysql, {"basedir": basedir}) for basedir in ("/usr/", "/rdsdbbin/mysql/")
        ]
    pool.close()
    assert ("rds_set_configuration" in (own.fix or ""), "rds_set_configuration" in rds.fix) == (False, True)


def test_doctor_reports_xa_other_engines_triggers_and_an_administrators_account(world):
    world.sql(
        OTHER_SHIP,
        "CREATE TABLE x_t (id INT) ENGINE = MyISAM; CREATE TRIGGER x_g BEFORE INSERT ON x_t"
        " FOR EACH ROW SET NEW.id = 1;"
        "CREATE TABLE x_u (id INT); XA START 'a'; INSERT INTO x_u VALUES (1);"
        "XA END 'a'; XA PREPARE 'a'; XA ROLLBACK 'a'",
    )
    findings = complaints(json.loads(world.ship("doctor", "--json", config=world.layout.config(OTHER_SHIP))))
    assert set(findings) == {"xa", "engines", "triggers"}
    assert world.named("fleet.x_t (MyISAM)") in findings["engines"]["message"]
    assert "account" in complaints(world.json("doctor", "--mysql", dsn(world, OTHER_SHIP, "root")))
    assert "Triggers could not be checked" in world.hawser("doctor", "--mysql", dsn(world, OTHER_SHIP, "app"))
    assert "Access denied" in world.hawser(
        "doctor", "--mysql", dsn(world, SHIP, "app").replace("app:", "app:x"), status=1
    )
    world.sql(OTHER_SHIP, "DROP TABLE x_t")


def test_doctor_reports_a_wrong_capture_setting_and_a_capture_that_is_down(world):
    url = f"http://127.0.0.1:{world.layout.port('shore/capture')}/connectors/hawser/config"
    httpx.patch(url, json={"skipped.operations": "t"}, trust_env=False, timeout=60).raise_for_status()
    findings = complaints(world.json("doctor", status=1))
    world.fleet.kill("shore/capture")
    assert findings["capture skipped.operations"]["fix"] == "Set skipped.operations=none and restart it."
    assert "does not answer" in complaints(world.json("doctor", status=1))["capture"]["message"]


def test_a_capture_that_runs_but_stays_silent_is_restarted_less_and_less_often(world, caplog):
    connect = ConnectClient(f"http://127.0.0.1:{world.layout.port(f'{SHIP}/capture')}")

    def readers():
        sql = "SELECT id FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'"
        return set(world.sql(SHIP, sql, user="root"))

    async def restart_if_needed(silent_seconds):
        pool = MySQLPool(dsn(world, SHIP, "hawser"))
        await connect.restart_if_needed(pool, silent_seconds)
        pool.close()

    # In MySQL's first minute, Hawser restarts the capture for another reason: MySQL has just restarted.
    eventually(lambda: int(world.sql(SHIP, "SHOW GLOBAL STATUS LIKE 'Uptime'")[0][1]) >= 60)
    # The wait counts from the last restart, however long the capture has been silent.
    for waited, silent_seconds, restarts in ((0, 59, False), (0, 60, True), (0, 3600, False), (120, 120, True)):
        before = eventually(readers)
        connect._restarted_at -= waited
        asyncio.run(restart_if_needed(silent_seconds))
        assert (f"silent for {silent_seconds} s" in caplog.text) == restarts
        if restarts:
            # Connect answers before it has restarted anything.
            eventually(lambda before=before: readers() - before)
        world.wait()
        assert bool(readers() - before) == restarts


def test_a_consumer_that_has_stopped_fetching_is_not_mistaken_for_an_empty_queue(world):
    async def read():
        async with kafka.open_queue(f"127.0.0.1:{world.layout.port(f'{SHIP}/kafka')}") as queue:
            _, end = await queue.bounds()
            queue._consumer._fetcher._fetch_task.cancel()
            async with asyncio.timeout(120):
                while not await queue.read(end, 1):
                    pass

    with pytest.raises(HawserError, match="has not handed it over"):
        asyncio.run(read())
