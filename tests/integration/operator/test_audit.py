"""An audit entry commits with its action, Hawser's own account cannot alter it, and a user can verify the trail."""

import csv
import json
import re
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import pytest

from bench.harness.seeding import Scale, seed
from tests.integration.conflicts.test_conflicts import clash


def faults(office_world, *options):
    """Returns the faults that `hawser audit verify` finds in the trail."""
    return office_world.json("audit", "verify", *options, status=1)["faults"]


def test_the_hash_chain_holds_under_many_writers_and_hawsers_account_cannot_alter_it(office_world, office):
    api = office.client()
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda n: api.post("/v1/nodes", json={"id": f"远洋-{n % 40}"}), range(60)))
    added = office_world.json("audit", "list", "--action", "node.add")
    assert len(added) == sum(answer.is_success for answer in answers) >= 40
    assert office_world.json("audit", "verify")["entries"] == added[-1]["id"] == len(added) + 1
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


def test_verify_finds_an_edited_entry_a_removed_entry_and_a_truncated_end(office_world, office):
    seed(office, Scale(nodes=2, rules=2, closed_conflicts=7, results=0))
    head = re.search(
        r"head is (\S+)", office_world.hawser("audit", "export", "--output", office_world.folder / "audit.jsonl")
    )[1]
    exported = list(map(json.loads, (office_world.folder / "audit.jsonl").read_text().splitlines()))
    assert (exported, head) == (office_world.json("audit", "list"), f"11:{exported[-1]['hash']}")
    assert "All 11 entries are intact" in office_world.hawser("audit", "verify", "--head", head)

    office.sql("DELETE FROM audit WHERE id > 8")
    assert office_world.json("audit", "verify")["intact"]
    assert faults(office_world, "--head", head) == ["Entries 9 to 11 are missing. The trail's tail was cut."]
    for name in ("new-1", "new-2", "new-3"):
        office_world.hawser("nodes", "add", name)
    assert "was rewritten" in faults(office_world, "--head", head)[0]

    office.sql("DELETE FROM audit WHERE id = 1")
    office.sql("UPDATE audit SET detail = 'took shore' WHERE id = 5")
    office.sql("UPDATE audit SET at = at + interval '1 microsecond' WHERE id = 7")
    assert [fault[:12] for fault in faults(office_world)] == ["Entry 1 is m", "Entry 5 does", "Entry 7 does"]


def test_an_export_opens_in_a_spreadsheet_as_text(office_world, office):
    details = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", 'a,"b"\r\nc', "已核对"]
    office.sql(
        "INSERT INTO audit_drafts (actor, action, subject, detail) SELECT 'a', 'b', '', unnest($1::text[])", details
    )
    office_world.hawser("audit", "export", "--format", "CSV", "--output", file := office_world.folder / "audit.csv")
    assert file.read_bytes().startswith(b"\xef\xbb\xbf")
    with file.open(encoding="utf-8-sig", newline="") as lines:
        written = [row["detail"] for row in csv.DictReader(lines)][1:]
    assert written == [*(f"'{detail}" for detail in details[:6]), *details[6:]]


def test_a_verdict_or_a_view_of_the_evidence_fails_if_its_audit_entry_cannot_be_written(world):
    (conflict,) = clash(world)
    before = world.audit()
    with world.inside.postgres_failing("INSERT", "audit", f"NEW.rule = '{world.named('x_t')}'"):
        assert "shore" not in world.hawser("conflicts", "show", conflict["id"], status=1).replace("shore's", "")
        world.resolve(conflict, "--take", "ship", status=1)
    assert (world.conflicts(), world.audit()) == ([conflict], before)
    world.hawser("conflicts", "show", conflict["id"], env={"HAWSER_TOKEN": world.add_user("x_duty", "arbiter")})
    assert world.audit() == [*before, (world.named("x_duty"), "evidence.view")]
    assert "intact" in world.hawser("audit", "verify")
