"""Release 0.1.0 runs this, so it uses that release's names. It writes each message with every field filled in."""

import asyncio
import json
import re
from datetime import UTC, date, datetime
from hashlib import sha256
from importlib.resources import files
from pathlib import Path

import yaml
from hawser.core.changes import Batch, Change, Operation, Overtaken
from hawser.core.cursor import Cursor
from hawser.core.errors import Problem
from hawser.core.eta import Pace
from hawser.core.filters import OPERATORS
from hawser.core.governance import ExpiryOrder, Governance, NodeSettings
from hawser.core.plan import Assignment
from hawser.core.rulefile import RuleSource
from hawser.core.schema import Column, Table, TableName
from hawser.core.streams import Hold, Outcome, Stream
from hawser.core.troubles import Notification, Notifications
from hawser.core.values import digest
from hawser.site.ledger import commit_ledger

import hawser
from hawser.core import chunks, letters, protocol, spared, wire
from ship_agent import facts

assert hawser.__version__ == "0.1.0"
NOW = datetime(2026, 12, 1, 8, 30, tzinfo=UTC)
RULES = """
format: 1
rules:
  - name: readings
    table: {ship: boat.reading, shore: fleet.reading}
    direction: up
    priority: low
    columns:
      - id
      - {shore: vessel, value: $node.id}
      - {ship: 状态, shore: state, transform: {trim: true, case: upper, map: {A: open}}}
      - ship: at
        shore: taken_at
        transform: {timezone: {from: Asia/Shanghai, to: UTC}, date_format: {from: "%d.%m.%Y", to: "%Y-%m-%d"}}
    nodes: [ship-1]
    filter: {any: [{id: {ge: 10}}, {状态: [A, B]}]}
    on_leave: keep
    on_drift: overwrite
    initial_load: none
    verify_every: 7d
    business_time: at
    transfer_window: ["22:00-06:00"]
    bypass_window: true
    quota: {warn: 1MiB, hard: 2MiB, action: pause_low}
    coalesce: true
    dataset_window:
      {column: at, days: 30, timezone: Asia/Shanghai, boundary: exclusive, future_skew: 2d, on_slide: delete}
    expiry: {column: at, after: 90d, target: apply_deletes, owner: Engineering, timezone: Asia/Shanghai}
    max_field_size: 2MiB
  - name: orders
    table: fleet.work_order
    direction: both
    priority: high
    columns: [id, passport, updated_at]
    conflict: {strategy: last_write_wins, column: updated_at, escalate_after: 2h}
    allow_cascade: true
    sensitive: [passport]
    audit: each_change
    keys_kept_apart: by UUID
"""


def save(name, value):
    Path(name).write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", "utf-8")


def row_of(n):
    """A value for each way of packing a column."""
    uuid = f"{n:08x}-0000-4000-8000-00000000abcd"
    texts = uuid, uuid.upper(), f"2026-12-01 08:{n:02}:00", f"{n}.25", f"船 {n}"
    return 1000 + n, *texts, n / 4, bytes([n] * 16), None if n % 2 else n


def control_messages():
    chunk = chunks.Chunk(
        1, chunks.Coverage(1, (9,), 100), (0,), (chunks.Block(chunks.Span((1,), (9,)), 8, 77),), values=((2,), ("b",))
    )
    comparison = chunks.Comparison(chunks.Coverage(1), 5, differences=(chunks.Difference((3,), 2, b"8 bytes!"),))
    groups = [spared.Group(40, 7, (5,), [41, 43], bytearray([1, 1]))]
    for operation, about, row in (
        (Operation.WHOLE, letters.Fetch(4, 5), (1, "whole")),
        (Operation.VERDICT, letters.Verdict(12, 1, b"8 bytes!", 9), (1, "decided")),
        (Operation.FETCH, letters.Fetch(6, 3), None),
        (Operation.ANSWER, (*letters.Answer(8, 3, 1, 1234, 0, "why", 1), 1, "refused"), (1, "the ship's")),
        (Operation.PROGRESS, letters.Progress("orders", 8, 3, 250), None),
        (Operation.NOTICE, letters.Notice(2, "was truncated"), None),
        (Operation.CHUNK, letters.Parcel(3, chunks.pack(chunk)), None),
        (Operation.COMPARISON, letters.Parcel(3, chunks.pack(comparison)), None),
        (Operation.SPARED, letters.Spared(spared.pack(groups)), None),
    ):
        yield letters.letter(7, operation, (1,), about, row)


def write_batches():
    origin = 1_796_000_000_000, "2026-12-01 08:00:00", None
    changes = [
        Change(n, 7, 0, (n,), tuple(range(1, 10)), row_of(n), None, (3, 100 * n, 0), *origin) for n in range(1, 41)
    ]
    changes.append(Change(44, 7, 1, (1,), (6,), ("new",), b"8 bytes!", (3, 9000, 1), *origin, 5))
    changes.append(Change(45, 7, 2, (2,), (), (), b"8 bytes!", (3, 9000, 2), *origin[:2], "too large"))
    changes += [each._replace(seq=seq) for seq, each in enumerate(control_messages(), 46)]
    for codec in ("zstd", "lz4", "none"):
        batch = Batch(2, changes, ((7, 0),), (Overtaken(8, 30, 20),))
        Path(f"batch-{codec}.bin").write_bytes(wire.encode(batch, codec))


def write_ledger():
    class Statements(list):
        async def rows(self, sql):
            self.append(sql)

    outcome = Outcome(9, 1234, {4: (2, "too long")}, {"orders": Hold(6, "no such table")})
    asyncio.run(commit_ledger(said := Statements(), Stream("shore", 1, "main"), outcome, control_messages()))
    for name, sql in zip(("letters", "outcome"), said, strict=True):
        Path(f"ledger-{name}.bin").write_bytes(bytes.fromhex(re.search(rf"{name} = \S*?'(\w+)'", sql)[1]))


def write_protocol(rules):
    p, token = protocol, "t" * 32
    column = Column("id", "enum", 4, 1, True, "utf8mb4", 4, "utf8mb4_bin", ("a",), False, True, True, True, True, "a")
    table = Table(TableName("fleet", "reading"), (column,), ("id",), constrained=("id",), referenced=("id",))
    bindings = {"id": "ship-1"}
    assignments = [
        Assignment(id=7 + at, version=2, rule=it, target=table, bindings=bindings) for at, it in enumerate(rules)
    ]
    backlog = p.Backlog(
        **dict.fromkeys(p.Backlog.model_fields, 3)
        | dict.fromkeys(("oldest_business_time", "newest_business_time"), "t")
    )
    quota = {"warn": 10, "hard": 20, "action": "refuse_rules"}
    settings = NodeSettings(
        up_limit=2048,
        down_limit=4096,
        timezone="Asia/Shanghai",
        transfer_window=["01:00-02:00"],
        quota=quota,
        min_free_disk=5,
    )
    expiry = ExpiryOrder(id=1, rule="r", column="at", cutoff="2026-01-01", keeps_deletes=True, dry_run=True, through=9)
    capture = p.CaptureStatus(
        state="stalled",
        reason="why",
        baseline="established",
        baseline_position="1:2:3",
        source_position="4:5:6",
        consumer_offset=7,
        notices=["n"],
    )
    pace = Pace(seconds=60, mean=2000, spread=0.25)
    messages = [
        p.Enrolment(code="code", token=token, state_id="state", node="ship-1", client_version="0.1.0", epoch=1),
        p.Identity(node="ship-1", epoch=2),
        p.NewToken(token=token),
        p.Piece(assignment=7, seq=1, crc=2, offset=3, total=4),
        p.Acknowledgement(received={"r": 5}, have=6, rest_ms=7),
        p.Report(
            client_version="0.1.0",
            capture=capture,
            stamp=p.Stamp(number=3, tag="ab", tried_ms=4),
            overtaken=True,
            same_notices=True,
            barrier=1,
            barrier_seq=2,
            barrier_seqs={"r": 2},
            received=3,
            checkpoint=4,
            governance=5,
            retries=6,
            last_error="e",
            last_error_at=NOW,
            rules=p.RulesAnswer(
                revision=2,
                active={7: "1:2:3"},
                refused={8: [Problem("r", ("columns", 1), "m", True)]},
                blocked={7: "b"},
            ),
            backlogs={"r": backlog},
            held={"r": "h"},
            giving_way={"r": "g"},
            alarms=[p.Alarm(kind="quota_hard", rule="r", message="m", action="block")],
            pace_up=pace,
            pace_down=pace,
            queue_bytes=7,
            free_disk_bytes=8,
            usage=[p.Usage(day=date(2026, 12, 1), rule="r", up=1, down=2)],
            counted={1: p.ExpiryCount(through=1, changes=2, size_bytes=3)},
        ),
        p.Receipt(now_ms=1, late=True, behind=True, recover="once_sent", rest_ms=2),
        p.Known(
            reports=1,
            results=2,
            rejected=3,
            rules_revision=4,
            governance=5,
            last_assignment=6,
            barrier=7,
            parcels={1: 2},
            coming={1: 3},
            limit_bytes=8,
            credit_bytes=9,
            order=["low"],
            giving_way=["r"],
            figures=True,
            remembers=True,
            asks=1,
            loading=2,
            wait=False,
        ),
        p.News(
            results=1,
            finished={"r": 2},
            spared={"r": (3, 4)},
            rejected=5,
            rejections=[p.Rejection(seq=1, rule="r", reason="why")],
            rules=p.RuleOffer(revision=2, wanted=[7, 8], assignments=assignments),
            governance=Governance(revision=3, settings=settings, paused=True, expiries=[expiry]),
            barrier=6,
            rotate=True,
            slices=[p.Slice(parcel=1, priority="high", offset=2, size_bytes=3, is_last=False)],
            more=["low"],
            backlogs={"r": backlog},
            seen={"r": 7},
            asks=[chunks.pack(chunks.Ask(2, keys=((1,),), number=4, assignment=7))],
            loading=[p.Loading(rule="r", since=7, source="ship", table="a.t", new_rows=True, added=["c"], behind=True)],
            loading_tag=8,
        ),
    ]
    save("protocol.json", {type(it).__name__: json.loads(it.model_dump_json(exclude_defaults=True)) for it in messages})
    schemas = {
        model.__name__: model.model_json_schema() for model in (p.News, p.Receipt, p.Acknowledgement, p.Identity)
    }
    save("client-schemas.json", schemas | {"filter operators": OPERATORS})


def write_state_records():
    """Those that the sample of the ship's state lacks, or has empty."""
    parcel = facts.Parcel(
        number=1, assignment=7, seq=2, crc=3, size_bytes=4, ends={"r": 5}, shares={"r": 0.5}, light=True, have=6
    )
    records = [
        facts.Parcels(parcels=[parcel]),
        facts.Renewal(state_id="state", token="token", capture_due=True),
        facts.Counted(expiries={1: protocol.ExpiryCount(through=1, changes=2, size_bytes=3)}),
        facts.ShoreBacklogs(as_of=NOW, backlogs={"r": protocol.Backlog(pending_events=3)}),
        facts.Mailbox(
            overtaken={"r": Overtaken(7, 2, 1)}, completed={1: 2}, streams={"held:r": facts.MailStream(reason="why")}
        ),
        facts.ActiveRules(refused={8: [Problem("r", ("columns", 1), "m")]}, unfit={7: "u"}, halted={7: "h"}),
        Governance(revision=3, settings=NodeSettings(up_limit=2048, quota={"warn": 10}), paused=True),
        Cursor(origin=("shore", 1), torn_letter=b"\x9d\x00\xff", notices={"a.t": "n"}, barrier_seqs={"r": 1}),
    ]
    save("state-records.json", {type(it).__name__: json.loads(it.model_dump_json()) for it in records})


def write_rest(rules):
    Path("rules.yaml").write_text(
        yaml.safe_dump(
            {"format": 1, "rules": [rule.as_written() for rule in rules]}, allow_unicode=True, sort_keys=False
        ),
        "utf-8",
    )
    save("rule-versions.json", [rule.model_dump(mode="json", exclude_none=True) for rule in rules])
    about = {"kind": "drift", "node": "ship-1", "rule": "orders", "message": "Two rows differ.", "active": True}
    alert = Notification(id=1, **about, raised_at=NOW, cleared_at=None, event="opened")
    save("webhook.json", Notifications(text=f"[opened] {alert}", alerts=[alert]).model_dump(mode="json"))
    scripts = ("hawser/store/migrations/0001_initial.sql", "ship_agent/migrations/0001_initial.sql")
    site = files("hawser").parent
    save("migrations.json", {name: sha256((site / name).read_bytes()).hexdigest() for name in scripts})
    save("digests.json", [digest(row_of(2), ()).hex(), digest((1, '{"b": 1, "a": 2}'), (1,)).hex()])


RULES_READ = RuleSource.read("rules.yaml", RULES.encode()).rules
write_batches()
write_ledger()
write_protocol(RULES_READ)
write_state_records()
write_rest(RULES_READ)
