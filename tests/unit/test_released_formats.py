"""This release reads the samples that release 0.1.0 wrote, and writes what that release must still read."""

import json
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from datetime import UTC, datetime
from hashlib import sha256
from types import SimpleNamespace

import jsonschema
import msgpack
import pytest
import zstandard
from pydantic import TypeAdapter

from hawser.core.apply.streams import ApplyOutcome, ParkedRule
from hawser.core.capture.cursor import Cursor
from hawser.core.conflicts.evidence import Evidence
from hawser.core.conflicts.record import Verdict
from hawser.core.link import protocol
from hawser.core.link.node_config import NodeConfig
from hawser.core.messages import chunks, control, skipping, wire
from hawser.core.messages.control import pack_messages, read_messages
from hawser.core.operator.alerts import Notifications
from hawser.core.operator.audit import AuditEntry, check_chain
from hawser.core.rows.changes import Change, Operation, OvertakenChanges
from hawser.core.rows.schema import Table, TableName
from hawser.core.rows.values import digest
from hawser.core.rules.rulefile import RuleSource
from hawser.core.rules.rules import Rule
from hawser.core.snapshots.record import SnapshotRecord
from hawser.site.capture.scan import CapturedWrite, scan
from hawser.site.mysql.ledger import pack_outcome, unpack_outcome
from hawser.store.db.results import unpack_receipts
from hawser.store.db.vault import Vault
from hawser.store.rules.assignments import read_version
from hawser.store.rules.rule_queries import StoredVersion
from ship_agent.status import read_status
from ship_agent.storage import encoded_batches, outbox
from ship_agent.storage import records as state_records
from ship_agent.storage.state import Format, ShipState
from tests import ROOT
from tests.samples import FOLDER, protocol_model

RECORDS = {
    record.KEY: record for record in (*vars(state_records).values(), Cursor, NodeConfig) if hasattr(record, "KEY")
}


def sample(name):
    """Returns a sample file's bytes, or its parsed content if it is JSON."""
    content = (FOLDER / name).read_bytes()
    return json.loads(content) if name.endswith(".json") else content


def bytea(text):
    """Returns the bytes of a PostgreSQL bytea value that was written as hexadecimal text."""
    return bytes.fromhex(text.removeprefix("\\x"))


def assert_contains(read, written):
    """Asserts that `read` has everything in `written`. It may also have keys that this release has added."""
    if isinstance(written, dict):
        for key, value in written.items():
            assert_contains(read[key], value)
    elif isinstance(written, list):
        for pair in zip(read, written, strict=True):
            assert_contains(*pair)
    else:
        assert read == written


def assert_round_trips(model, written):
    """Asserts that the model reads the JSON value, and writes it again with nothing lost."""
    adapter = TypeAdapter(model)
    assert_contains(json.loads(adapter.dump_json(adapter.validate_json(json.dumps(written)))), written)


POSTGRESQL = sample("postgresql.json")
VAULT = Vault([POSTGRESQL["evidence_key"]])


def test_no_released_migration_has_been_edited():
    released = sample("migrations.json")
    folders = {"hawser/store/migrations": "hawser/store/db", "ship_agent/migrations": "ship_agent/storage"}
    for name, checksum in released.items():
        folder, _, script = name.rpartition("/")
        assert sha256((ROOT / folders[folder] / "migrations" / script).read_bytes()).hexdigest() == checksum


def assert_control_messages(messages):
    """Asserts that these are the sample's nine control messages, one of each kind, with their fields intact."""
    whole, verdict, fetch, answer, progress, notice, chunk, comparison, skipped = messages
    assert [message.operation for message in messages] == [*range(3, 12)]
    assert all(map(control.is_well_formed, messages))
    assert (control.read(control.FetchMessage, whole)[:2], whole.values) == ((4, 5), (1, "whole"))
    assert control.read(control.VerdictMessage, verdict)[:4] == (12, 1, b"8 bytes!", 9)
    assert control.read(control.FetchMessage, fetch)[:2] == (6, 3)
    assert control.read(control.AnswerMessage, answer)[:7] == (8, 3, 1, 1234, 0, "why", 1)
    assert (answer.values, control.command_row(answer)) == ((1, "the ship's"), (1, "refused"))
    assert control.read(control.ProgressMessage, progress) == control.ProgressMessage("orders", 8, 3, 250)
    assert control.read(control.NoticeMessage, notice) == control.NoticeMessage(
        control.NoticeKind.HALTED, "was truncated"
    )
    rows = chunks.unpack(chunks.Chunk, control.read(control.SnapshotPayload, chunk).packed)
    assert (rows.values, rows.coverage.table_rows, rows.blocks[0].span.through) == (((2,), ("b",)), 100, (9,))
    compared = chunks.unpack(chunks.Comparison, control.read(control.SnapshotPayload, comparison).packed)
    assert (compared.equal, compared.differences) == (5, (chunks.Difference((3,), 2, b"8 bytes!"),))
    groups = skipping.unpack(control.read(control.SkippedMessage, skipped).packed, 54)
    assert groups == [skipping.SkippedGroup(skipping.MergedInto(40), 7, (5,), [41, 43], bytearray([1, 1]))]


@pytest.mark.parametrize("codec", ["zstd", "lz4", "none"])
def test_a_released_batch_is_read(codec):
    batch = wire.decode(sample(f"batch-{codec}.bin"))
    assert (batch.epoch, batch.after, batch.overtaken) == (2, ((7, 0),), (OvertakenChanges(8, 30, 20),))
    for n, change in enumerate(batch.changes[:40], 1):
        uuid = f"{n:08x}-0000-4000-8000-00000000abcd"
        texts = uuid, uuid.upper(), f"2026-12-01 08:{n:02}:00", f"{n}.25", f"船 {n}"
        values = 1000 + n, *texts, n / 4, bytes([n] * 16), None if n % 2 else n
        origin = (3, 100 * n, 0), 1_796_000_000_000, "2026-12-01 08:00:00", None
        assert change == Change(n, 7, Operation.INSERT, (n,), tuple(range(1, 10)), values, None, *origin)
    update, delete = batch.changes[40:42]
    assert (update.columns, update.values, update.baseline, update.seen) == ((6,), ("new",), b"8 bytes!", 5)
    assert (delete.operation, delete.key, delete.fault) == (Operation.DELETE, (2,), "too large")
    assert_control_messages(batch.changes[42:])


def test_the_same_batch_is_still_written_in_the_same_bytes():
    assert wire.encode(wire.decode(sample("batch-none.bin")), "none") == sample("batch-none.bin")


def test_the_baseline_digest_of_a_row_is_unchanged():
    row = wire.decode(sample("batch-none.bin")).changes[1].values
    assert [digest(row, ()).hex(), digest((1, '{"a":2,"b":1}'), (1,)).hex()] == sample("digests.json")


def test_released_control_messages_in_the_binlog_are_read_and_still_written_alike():
    messages, rest = read_messages(sample("ledger-letters.bin"))
    assert_control_messages(messages)
    # Release 0.1.0 reads exactly these fields, and replaces the first.
    ours, theirs = msgpack.Unpacker(), msgpack.Unpacker()
    ours.feed(pack_messages(messages))
    theirs.feed(sample("ledger-letters.bin"))
    assert ([message[1:] for message in ours], rest) == ([message[1:] for message in theirs], b"")


def test_released_ledger_outcomes_are_read_and_still_written_alike():
    outcome = unpack_outcome(9, sample("ledger-outcome.bin"))
    assert outcome == ApplyOutcome(9, 1234, {4: (2, "too long")}, {"orders": ParkedRule(6, "no such table")})
    assert zstandard.decompress(pack_outcome(outcome)) == zstandard.decompress(sample("ledger-outcome.bin"))
    for ((stream, offset, stored),) in sample("ledgers.json").values():
        unpacked = unpack_outcome(offset, bytes.fromhex(stored))
        assert (stream, unpacked.parked, unpacked.applied_ms > 1_700_000_000_000) == ("main", {}, True)


@pytest.mark.parametrize("name", sample("protocol.json"))
def test_a_released_protocol_message_is_read_with_nothing_lost(name):
    assert_round_trips(protocol_model(name), sample("protocol.json")[name])


@pytest.mark.parametrize("name", ["News", "Receipt", "Acknowledgement", "Identity"])
def test_a_response_that_uses_nothing_new_fits_the_released_clients_schema(name):
    answer = protocol_model(name).model_validate_json(json.dumps(sample("protocol.json")[name]))
    jsonschema.validate(json.loads(answer.model_dump_json(exclude_defaults=True)), sample("client-schemas.json")[name])


def test_a_poll_that_names_no_client_level_has_level_1():
    assert protocol.PollRequest.model_validate(sample("protocol.json")["Known"]).level == 1


def test_a_released_rule_file_gives_the_versions_that_were_stored_for_it():
    rules = RuleSource.read("rules.yaml", sample("rules.yaml")).rules
    assert rules == [Rule.model_validate(definition) for definition in sample("rule-versions.json")]
    assert_round_trips(list[Rule], sample("rule-versions.json"))
    assert [rule.name for rule in rules] == ["readings", "orders"]


def test_the_webhook_still_gets_every_released_field():
    written = sample("webhook.json")
    (alert,) = written["alerts"]
    ours = Notifications.model_validate(written).model_dump(mode="json")
    assert (ours["format"], alert.keys() - ours["alerts"][0].keys()) == (1, set())
    assert_contains(ours["alerts"][0], {key: alert[key] for key in alert.keys() - {"title", "next_step"}})


def test_a_released_audit_trail_still_verifies():
    entries = sorted(map(AuditEntry.model_validate, POSTGRESQL["audit"]), key=lambda entry: entry.id)
    verification = check_chain(entries, None)
    assert (verification.faults, verification.entries > 10) == ([], True)


@pytest.mark.parametrize(
    ("table", "column", "model"),
    [
        ("rule_versions", "definition", Rule),
        ("rule_versions", "target", Table),
        ("nodes", "report", protocol.Heartbeat),
        ("nodes", "stamp", protocol.HeartbeatNumber),
        ("shore", "cursor", Cursor),
        ("shore", "sources", list[Table]),
        ("snapshots", "job", SnapshotRecord),
        ("flows", "backlog", protocol.Backlog),
    ],
)
def test_a_released_json_column_of_postgresql_is_read_with_nothing_lost(table, column, model):
    assert any(row[column] for row in POSTGRESQL[table])
    assert_round_trips(list[model], [row[column] for row in POSTGRESQL[table]])


def test_released_rule_versions_are_read():
    versions = {row["rule"]: read_version(StoredVersion(**row)) for row in POSTGRESQL["rule_versions"]}
    assert (versions["orders"].rule.two_way, versions["manuals"].shore_table.key) == (True, ("id",))


def test_released_evidence_and_verdicts_are_decrypted_and_read():
    by_key = {tuple(msgpack.unpackb(VAULT.decrypt(bytea(row["key"])))): row for row in POSTGRESQL["conflicts"]}
    evidence = Evidence.unpack(VAULT.decrypt(bytea(by_key[1,]["evidence"])))
    assert (evidence.ship.row, evidence.shore.row) == ((1, "by ship-1"), (1, "by shore"))
    verdict = Verdict.unpack(VAULT.decrypt(bytea(by_key[2,]["verdict"])))
    assert (verdict.ruling[:3], verdict.decided_by) == (("shore", (2, "by shore"), "The office knows."), "admin")
    assert verdict.evidence.ship.row == (2, "by ship-1")


def test_released_results_are_decrypted_and_read():
    operations = Counter()
    for row in POSTGRESQL["results"]:
        receipts = unpack_receipts(VAULT.decrypt(bytea(row["receipts"])))
        assert (receipts[0].seq, receipts[-1].seq) == (row["first_seq"], row["last_seq"])
        operations.update(receipt.operation for receipt in receipts if row["rule"] == "readings")
    assert operations == {Operation.INSERT: 20, Operation.UPDATE: 1, Operation.DELETE: 1}


def test_released_commands_and_chunk_requests_are_read():
    changes = [change for row in POSTGRESQL["commands"] for change in wire.decode(bytea(row["body"])).changes]
    assert sum(change.values == ("新 row",) for change in changes) == 40
    requests = {row["number"]: chunks.unpack(chunks.ChunkRequest, bytea(row["body"])) for row in POSTGRESQL["asks"]}
    assert [(request.number, request.mode) for number, request in requests.items() if number] == [
        (number, chunks.Mode.ROWS) for number in requests if number
    ]


def test_released_kafka_records_are_scanned():
    lines = sample("kafka.jsonl").splitlines()
    records = [SimpleNamespace(offset=at, value=line, headers=()) for at, line in enumerate(lines)]
    names = TableName("fleet", "readings"), TableName("fleet", "orders")
    step = scan(Cursor(), records, {name: Table(name, (), ()) for name in names})
    assert (step.record_count, sum(isinstance(item, CapturedWrite) for item in step.items)) == (len(records), 44)


@pytest.fixture
def state(tmp_path):
    """A copy of the released ship's state, opened and migrated by this release."""
    shutil.copy(FOLDER / "state.sqlite", tmp_path)
    with closing(ShipState(tmp_path)) as state:
        yield state


def test_the_ships_state_is_migrated_with_its_backlog(state):
    state.check_integrity()
    status = read_status(state, False, datetime.now(UTC))
    assert (status.node, status.epoch, status.pending_events) == ("ship-1", 1, 44)
    assert state.get(Format).oldest_reader == 1
    encoded = encoded_batches.build(state, ["readings"], False, 1 << 20, None, "zstd")
    batch = wire.decode(state.read_fragment(encoded.number, 0, encoded.size_bytes))
    assert [change.values for change in batch.changes] == [("新 row",)] * 20 + [("edited",), ()]
    assert outbox.flows(state)["readings"].encoded == batch.changes[-1].seq


def test_each_released_state_record_is_read_with_nothing_lost(state):
    with closing(sqlite3.connect(f"file:{FOLDER}/state.sqlite?immutable=1", uri=True)) as released:
        stored = {key: json.loads(body) for key, body in released.execute("SELECT name, body FROM facts")}
        assignments = released.execute("SELECT id, body FROM assignments").fetchall()
    for key, written in stored.items():
        assert_contains(json.loads(state.get(RECORDS[key]).model_dump_json()), written)
    for identifier, body in assignments:
        assert_contains(json.loads(state.assignment(identifier).model_dump_json()), json.loads(body))
    for key, written in sample("state-records.json").items():
        assert_round_trips(RECORDS[key], written)
    assert (len(stored.keys() | sample("state-records.json")), len(assignments)) == (17, 4)
