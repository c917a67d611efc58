"""The audit trail: written with its fact, beyond the reach of Hawser's account, and checked from outside."""

import csv
import json
import re
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import pytest

from bench.seeding import Scale, seed
from tests.integration.conflicts.test_conflicts import clash


def faults(desk, *options):
    return desk.json("audit", "verify", *options, status=1)["faults"]


def test_the_chain_holds_under_many_writers_and_hawsers_account_cannot_alter_it(desk, office):
    api = office.client()
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda n: api.post("/v1/nodes", json={"id": f"远洋-{n % 40}"}), range(60)))
    added = desk.json("audit", "list", "--action", "node.add")
    assert len(added) == sum(answer.is_success for answer in answers) >= 40
    assert desk.json("audit", "verify")["entries"] == added[-1]["id"] == len(added) + 1
    for sql in (
        "UPDATE audit SET actor = 'x'",
        "DELETE FROM audit",
        "TRUNCATE audit",
        "INSERT INTO audit SELECT id + 99, at, actor, action, node, rule, subject, detail, hash FROM audit",
        "DELETE FROM audit_drafts",
        "ALTER TABLE audit_drafts DISABLE TRIGGER chain",
    ):
        with pytest.raises(asyncpg.InsufficientPrivilegeError):
            office.sql(sql, dsn=office.dsn("hawser"))


def test_verify_finds_an_edit_a_removal_and_a_cut_tail(desk, office):
    seed(office, Scale(nodes=2, rules=2, closed_conflicts=7, results=0))
    head = re.search(r"head is (\S+)", desk.hawser("audit", "export", "--output", desk.folder / "audit.jsonl"))[1]
    exported = list(map(json.loads, (desk.folder / "audit.jsonl").read_text().splitlines()))
    assert (exported, head) == (desk.json("audit", "list"), f"10:{exported[-1]['hash']}")
    assert "All 10 entries are intact" in desk.hawser("audit", "verify", "--head", head)

    office.sql("DELETE FROM audit WHERE id > 8")
    assert desk.json("audit", "verify")["intact"]
    assert faults(desk, "--head", head) == ["Entries 9 to 10 are missing. The trail's tail was cut."]
    for name in ("new-1", "new-2"):
        desk.hawser("nodes", "add", name)
    assert "was rewritten" in faults(desk, "--head", head)[0]

    office.sql("DELETE FROM audit WHERE id = 1")
    office.sql("UPDATE audit SET detail = 'took shore' WHERE id = 5")
    office.sql("UPDATE audit SET at = at + interval '1 microsecond' WHERE id = 7")
    assert [each[:12] for each in faults(desk)] == ["Entry 1 is m", "Entry 5 does", "Entry 7 does"]


def test_an_export_opens_in_a_spreadsheet_as_text(desk, office):
    details = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", 'a,"b"\r\nc', "已核对"]
    office.sql(
        "INSERT INTO audit_drafts (actor, action, subject, detail) SELECT 'a', 'b', '', unnest($1::text[])", details
    )
    desk.hawser("audit", "export", "--format", "CSV", "--output", file := desk.folder / "audit.csv")
    assert file.read_bytes().startswith(b"\xef\xbb\xbf")
    with file.open(encoding="utf-8-sig", newline="") as lines:
        written = [row["detail"] for row in csv.DictReader(lines)][1:]
    assert written == [*(f"'{each}" for each in details[:6]), *details[6:]]


def test_with_no_entry_there_is_no_verdict_and_no_look_at_the_evidence(world):
    (conflict,) = clash(world)
    before = world.audit()
    with world.inside.postgres_failing("INSERT", "audit", f"NEW.rule = '{world.named('x_t')}'"):
        assert "shore" not in world.hawser("conflicts", "show", conflict["id"], status=1).replace("shore's", "")
        world.resolve(conflict, "--take", "ship", status=1)
    assert (world.conflicts(), world.audit()) == ([conflict], before)
    world.hawser("conflicts", "show", conflict["id"], env={"HAWSER_TOKEN": world.person("x_duty", "arbiter")})
    assert world.audit() == [*before, (world.named("x_duty"), "evidence.view")]
    assert "intact" in world.hawser("audit", "verify")
