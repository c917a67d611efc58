"""The values of sensitive and unlisted columns appear only where they may: never in logs, reports or traces."""

import secrets
import subprocess
from pathlib import Path

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from hawser.core.messages.wire import decode
from hawser.core.rules.sensitive import MASK
from tests.integration.harness.calling import client
from tests.integration.harness.listener import listening
from tests.integration.harness.world import BOTH, SHIP, SHORE, eventually

TABLE = "CREATE TABLE x_t (id INT PRIMARY KEY, note VARCHAR(99), passport_no VARCHAR(99), pay VARCHAR(99))"
LISTED = {"columns": ["id", "note", "passport_no"], "sensitive": ["passport_no"]}


def folders_with(world, secret):
    """Returns the sandbox's folders, such as `shore/mysql/data`, that have the secret in one of their files."""
    grep = subprocess.run(["grep", "-rlaFs", secret, "."], cwd=world.layout.folder, capture_output=True, text=True)
    return {"/".join(Path(line).parts[:3]) for line in grep.stdout.splitlines()}


def test_a_sensitive_column_is_refused_unless_the_rule_names_it_and_is_approved(office_world, office):
    office_world.create("CREATE TABLE x_t (id INT PRIMARY KEY, apiKey TEXT, 护照号 TEXT, wage INT, note TEXT)")

    def apply(status, **settings):
        return office_world.hawser(
            "rules", "apply", office_world.rule_file(office_world.rule(nodes=None, **settings)), status=status
        )

    output = apply(2, sensitive=["护照号"])
    assert ('"apiKey", which is sensitive' in output, output.count("which is sensitive")) == (True, 1)
    assert 'Did you mean "note"?' in apply(2, sensitive=["apiKey", "护照号", "notes"])
    apply(0, sensitive=["APIKEY", "护照号"])
    assert "needs approval" in office_world.hawser("rules", "publish", "x_t", status=1)
    office_world.hawser("rules", "approve", "x_t", env={"HAWSER_TOKEN": office_world.add_user("officer", "approver")})
    assert "sensitive columns APIKEY, 护照号" in office_world.hawser("audit", "list", "--action", "rule.approve")

    office.start({"sensitive_columns": office_world.named("other.note, x_t.Wage"), "evidence_key": ""})
    output = office_world.hawser("rules", "publish", "x_t", status=2)
    assert ['"wage", which is sensitive' in output, "evidence_key" in output, '"note"' in output] == [True, True, False]


def test_a_sensitive_key_is_masked_and_still_finds_its_row(world):
    world.sync("CREATE TABLE x_t (passport VARCHAR(20) PRIMARY KEY, n INT)", **BOTH, sensitive=["passport"])
    with world.offline():
        for number, site in enumerate((SHIP, SHORE)):
            world.sql(site, f"INSERT INTO x_t VALUES ('E1234567', {number})")
    world.wait()
    lookup = world.json("where", "x_t", "e1234567")
    assert {entry["key"] for entry in (*lookup["events"], *lookup["conflicts"])} == {MASK}
    assert (len(lookup["conflicts"]), world.json("where", "x_t", "E7")["events"]) == (1, [])
    assert "E1234567" not in repr([lookup, world.json("conflicts", "show", lookup["conflicts"][0]["id"])])


@pytest.mark.long
def test_ac_010_planted_secrets_appear_only_where_allowed_and_each_batch_is_traced(world):
    note, passport, ships, shores = planted = [secrets.token_hex(16) for _ in range(4)]
    pay = {SHIP: ships, SHORE: shores}
    world.sync(TABLE, **BOTH, **LISTED)
    # MySQL's message for a duplicate quotes the value, and so can a trigger's.
    world.sql(SHORE, "ALTER TABLE x_t ADD UNIQUE (passport_no)")
    refusal = "IF NEW.id = 4 THEN SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = @quoted; END IF"
    refusal = f"BEGIN SET @quoted = CONCAT(NEW.note, NEW.passport_no); {refusal}; END"
    world.sql(SHIP, f"CREATE TRIGGER x_refuse BEFORE INSERT ON x_t FOR EACH ROW {refusal}")

    def insert(site, key, suffix):
        world.sql(site, "INSERT INTO x_t VALUES (%s, %s, %s, %s)", (key, note, passport + suffix, pay[site]))

    def unpacked(table):
        return repr([decode(body) for (body,) in world.inside.postgres(f"SELECT body FROM {table}")])

    with listening() as (url, posts):
        settings = f'otlp_endpoint = "{url}"\nwebhook_url = "{url}"\nlog_level = "debug"'
        with world.shore_settings(settings, "shore/gateway", "shore/worker"):
            with world.offline():
                for site, key, suffix in (
                    (SHIP, 1, "a"),
                    (SHORE, 1, "b"),
                    (SHIP, 2, ""),
                    (SHIP, 3, ""),
                    (SHORE, 4, "c"),
                ):
                    insert(site, key, suffix)
                waiting = eventually(
                    lambda: repr(found := world.inside.outbox_changes()) * (repr(found).count(note) == 3)
                )
                waiting += eventually(lambda: (found := unpacked("commands")) * (found.count(note) == 2))
            world.wait()
            world.sql(SHORE, "RENAME TABLE x_t TO x_away")
            insert(SHIP, 5, "d")
            eventually(lambda: world.alerts("rule_blocked", "x_t"))
            waiting += unpacked("inbox")
            world.sql(SHORE, "RENAME TABLE x_away TO x_t")
            world.wait()
            assert {("3", "CONFLICT_RECORDED"), ("4", "COMMAND_REJECTED"), ("5", "APPLIED")} <= set(world.results())

            def spans(event):
                requests = (ExportTraceServiceRequest.FromString(body) for body, _ in posts if body[:1] != b"{")
                scopes = (
                    scope
                    for request in requests
                    for resource in request.resource_spans
                    for scope in resource.scope_spans
                )
                return [span for scope in scopes for span in scope.spans if span.trace_id.hex() == event["trace_id"]]

            up, down = world.events("--key", 5)[0], world.events("--key", 1, "--result", "FORWARDED")[0]
            eventually(lambda: {span.name for span in spans(up)} == {"intake", "receive", "apply", "result"})
            eventually(lambda: {span.name for span in spans(down)} >= {"intake", "deliver"})
            (root,) = (span for span in spans(up) if not span.parent_span_id)
            assert {span.parent_span_id for span in spans(up)} == {b"", root.span_id}
            eventually(lambda: any(b"rule_blocked" in body for body, _ in posts))

    (conflict,) = world.conflicts("--key", 1)
    shown = world.json("conflicts", "show", conflict["id"])
    assert shown["ship"]["row"] == shown["shore"]["row"] == {"id": "1", "note": note, "passport_no": MASK}
    assert shown["differing"] == ["passport_no"]
    world.resolve(conflict, "--take", "ship")
    world.wait()
    assert world.sql(SHORE, "SELECT passport_no FROM x_t WHERE id = 1") == [(f"{passport}a",)]
    world.verify(status=1)

    reports = [world.json(*line.split()) for line in ("status", "alerts list", "audit list --rule x_t", "where x_t 1")]
    reports += [world.events(), world.conflicts(), world.loads("--all"), world.ship_status(), posts]
    reports += [client(world, "api", world.layout.description()["token"]).get("/metrics").text]
    assert [secret for secret in planted if secret in repr(reports)] == []
    stored = repr(world.inside.postgres("SELECT * FROM conflicts WHERE id = $1", conflict["id"]))
    assert (passport in stored, waiting.count(passport), ships in waiting, shores in waiting) == (
        False,
        6,
        False,
        False,
    )

    for site, secret in pay.items():
        assert folders_with(world, secret) - {f"{site}/kafka/data"} == {f"{site}/mysql/data"}
    # A listed column travels, so it passes through both sites' stores. It is in no log, and in no history.
    stores = {f"{site}/{store}/data" for site in pay for store in ("mysql", "kafka", "postgres")}
    for secret in (note, passport):
        assert {
            folder for folder in folders_with(world, secret) - stores if "client/state.sqlite" not in folder
        } == set()


@pytest.mark.long
def test_the_capture_can_keep_a_column_out_of_kafka(world):
    secret = secrets.token_hex(16)
    world.sync(TABLE, columns=["id", "note"])
    url = f"http://127.0.0.1:{world.layout.port(f'{SHIP}/capture')}/connectors/hawser/config"
    try:
        setting = {"column.exclude.list": rf"fleet\.{world.prefix}t\.pay"}
        httpx.patch(url, json=setting, trust_env=False, timeout=60).raise_for_status()
        world.wait()
        world.fleet.kill(f"{SHIP}/client")
        world.write(f"INSERT INTO x_t VALUES (1, 'in{secret}', '', 'out{secret}'); UPDATE x_t SET note = 'new'")
        eventually(lambda: world.inside.queue_text().count(f"in{secret}") == 2)
        assert f"out{secret}" not in world.inside.queue_text()
        world.fleet.start(f"{SHIP}/client")
        world.wait()
        assert world.read("SELECT id, note, pay FROM x_t") == [(1, "new", None)]
        assert folders_with(world, f"out{secret}") == {f"{SHIP}/mysql/data"}
    finally:
        world.fleet.kill(f"{SHIP}/capture")
