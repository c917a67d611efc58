"""A trigger's text shows what it does, and only a trigger that would do harm gets a warning."""

import pytest

from hawser.core.apply.triggers import GUARD, indirect_warnings, trigger_warnings
from hawser.core.rows.schema import TableName, Trigger
from hawser.site.mysql.triggers import parse_trigger
from tests.unit.samples import BOTH, rule

JOB = TableName("fleet", "job")
AUDIT = "INSERT INTO job_audit(job_id,who) VALUES(NEW.id,USER())"


@pytest.mark.parametrize(
    ("body", "overwrites", "writes"),
    [
        (AUDIT, "", "fleet.job_audit"),
        ("replace low_priority `log`.`a``b` set n = NEW.hours", "", "log.a`b"),
        ("INSERT IGNORE totals VALUES (1) ON DUPLICATE KEY UPDATE n = n + 1", "", "fleet.totals"),
        (
            "UPDATE a JOIN b ON f(a.x, b.x) SET a.n = 1, b.n = NEW.id WHERE IF(a.y, NEW.id = 1, 0)",
            "",
            "fleet.a fleet.b",
        ),
        ("BEGIN DELETE x FROM a x, other.b WHERE 1; DELETE QUICK FROM 日志; END", "", "fleet.a other.b fleet.日志"),
        ("SET new.`Hours` = OLD.hours + 1, @a = IF(1, NEW.id = 2, 3), NEW.due := NOW()", "hours due", ""),
        ("SET NEW.title = REPLACE(INSERT(NEW.title, 1, 1, 'UPDATE a'), ';', '') -- DELETE FROM b", "title", ""),
        ("BEGIN SELECT n INTO @n FROM a FOR UPDATE; SET @m = NEW.update; END", "", ""),
        ("IF NEW.hours < 0 THEN SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'no'; END IF", "", ""),
        ("IF NEW.due IS NULL THEN SET NEW.due = NOW(), NEW.hours = 0; END IF", "hours", ""),
        ("SET NEW.due = IFNULL(NEW.due, NOW()), NEW.hours := COALESCE(NEW.hours + 1, 0)", "hours", ""),
    ],
)
def test_the_columns_and_tables_that_a_trigger_writes_are_found(body, overwrites, writes):
    trigger = parse_trigger("t", JOB, body)
    assert (" ".join(trigger.overwrites), " ".join(map(str, trigger.writes))) == (overwrites, writes)


@pytest.mark.parametrize(
    ("body", "settings", "words"),
    [
        (AUDIT, {}, "fleet.job_audit, which is synced too"),
        ("INSERT INTO outbox VALUES (1)", {}, "acts twice, once on each"),
        ("CALL notify(NEW.id)", {}, "calls a procedure"),
        ("SET NEW.hours = OLD.hours + 1", BOTH, 'It sets "hours"'),
        (f"/* @hawser_applying */ BEGIN SET @a = '@hawser_applying'; {AUDIT}; END", {}, "acts twice"),
        (f"{GUARD} {AUDIT}; END IF", {}, None),
        (f"IF NOT COALESCE(@`HAWSER_APPLYING`, 0) THEN {AUDIT}; END IF", {}, None),
        ("SET NEW.due = NOW()", {}, None),
        ("SET NEW.title = IFNULL(NEW.title, '')", {}, None),
        (AUDIT, {"direction": "down"}, None),
        (AUDIT, {"table": "fleet.other"}, None),
    ],
)
def test_only_a_trigger_that_does_harm_on_a_target_gets_a_warning(body, settings, words):
    running = [rule(**settings), rule(name="audits", table="fleet.job_audit")]
    warnings = trigger_warnings(running[0], running, [parse_trigger("t", JOB, body)], "shore")
    assert [words in it.message and GUARD in it.message for it in warnings] == [True] * bool(words)


def test_a_trigger_whose_text_is_unknown_and_one_that_fills_a_new_rules_table_get_warnings():
    (unknown,) = trigger_warnings(rule(), [], [Trigger("t", JOB, is_known=False)], "shore")
    audits = rule(name="audits", table="fleet.job_audit")
    (indirect,) = indirect_warnings(audits, [rule()], [parse_trigger("t", JOB, AUDIT)], "shore")
    assert ("`hawser grants`" in unknown.message, "acts twice" in indirect.message) == (True, True)


@pytest.mark.parametrize(
    ("body", "only_inserts"),
    [
        ("INSERT INTO log VALUES (REPLACE(NEW.a, 'update', ''))", True),
        ("INSERT INTO total VALUES (1) ON DUPLICATE KEY UPDATE n = n + 1", False),
        ("BEGIN INSERT INTO log VALUES (1); DELETE FROM total; END", False),
        ("SET NEW.a = 1", False),
    ],
)
def test_a_trigger_that_only_adds_rows_is_told_from_one_that_changes_some(body, only_inserts):
    assert parse_trigger("t", TableName("fleet", "job"), body).only_inserts == only_inserts
