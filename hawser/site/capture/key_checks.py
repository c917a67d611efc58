"""Checks that a site generates only its own share of the keys: before it starts a rule, and while it runs one.

The server's settings show what new sessions will do. A session can keep or set other values, so intake also notes each
inserted key that is not the site's own. See docs/keys.md.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Literal

from hawser.core.base.errors import Problem, full_stop
from hawser.core.base.findings import Finding
from hawser.core.link.key_report import KeyReport
from hawser.core.link.protocol import Alarm
from hawser.core.rows import interleaving
from hawser.core.rows.changes import SHORE
from hawser.core.rows.interleaving import KeyShare
from hawser.core.rows.schema import INTEGER_BITS, Table
from hawser.core.rules.rules import End, Rule
from hawser.site.mysql import key_counters
from hawser.site.mysql.connection import MySQL, MySQLError
from hawser.site.mysql.key_counters import GeneratedColumn, KeySettings

CHECK_SECONDS = 5
_SURVEY_MS = 600_000
"""How often the room in all the server's AUTO_INCREMENT columns is measured."""
_STRAY_ALERT_MS = 3_600_000
_MAX_NAMED = 8


def interleaves(rule: Rule) -> bool:
    """Returns whether the rule's keys are interleaved. That has no meaning if only the shore inserts."""
    return rule.keys is not None and rule.sent_by("ship")


def generated_key(rule: Rule, table: Table, end: End) -> GeneratedColumn | None:
    """Returns the listed AUTO_INCREMENT column that the rule interleaves on this end, if there is one."""
    listed = (table.find(item.name_on(end) or "") for item in rule.columns if interleaves(rule) and rule.sent_by(end))
    columns = (column for column in listed if column and column.auto_increment and column.type in INTEGER_BITS)
    return next((GeneratedColumn(table.name, column) for column in columns), None)


def _place(site: str) -> str:
    return "the shore" if site == SHORE else site


def no_offset_left(node: str, share: KeyShare) -> str:
    return f"Hawser has no offset left for {node}, because the fleet has had {share.step - 2:,} ships before it."


def settings_fault(site: str, share: KeyShare, settings: KeySettings) -> str | None:
    """Returns what is wrong with a server's step and offset, and the fix, or None if they are right."""
    if not share.is_available:
        return no_offset_left(site, share)
    if (settings.step, settings.offset) == (share.step, share.offset):
        return None
    return (
        f"MySQL on {_place(site)} has auto_increment_increment = {settings.step} and auto_increment_offset = "
        f"{settings.offset}, so it can generate another site's keys. Run what `hawser nodes keys {site}` prints there "
        f"({share.sql}), and then reconnect the applications."
    )


def size_problems(rule: Rule, generated: GeneratedColumn, site: str) -> list[Problem]:
    """Refuses a column that is too small for interleaved keys, and warns of one that a busy table could fill."""
    if interleaving.is_ample(generated.column):
        return []
    message = (
        f"has keys: interleaved, and {generated} on {_place(site)} has room for only "
        f"{interleaving.keys_left(generated.column):,} keys at a step of {interleaving.STEP:,}. "
        "Make it a BIGINT on every site, with the columns that refer to it."
    )
    return [Problem(rule.name, ("keys",), message, warning=not interleaving.is_too_small(generated.column))]


async def _counter_fault(mysql: MySQL, site: str, generated: GeneratedColumn, floor: int) -> str | None:
    """Raises a counter above the keys that other sites' rows may have. Returns the fix if that does not work."""
    if await key_counters.raise_counter(mysql, generated, floor):
        return None
    return (
        f"{generated.table} on {_place(site)} could generate a key that an older row of another site has, and Hawser "
        f"could not raise its counter. Run there: ALTER TABLE {generated.table.sql} AUTO_INCREMENT = {floor + 1};"
    )


async def problems_on_ship(mysql: MySQL, rule: Rule, table: Table, node: str, share: KeyShare | None) -> list[Problem]:
    """Returns why a ship cannot start a rule with interleaved keys. It needs an open transaction."""
    if share is None or (generated := generated_key(rule, table, "ship")) is None:
        return []
    if errors := [problem for problem in size_problems(rule, generated, node) if not problem.warning]:
        return errors
    fault = settings_fault(node, share, await key_counters.read_settings(mysql))
    fault = fault or await _counter_fault(mysql, node, generated, share.floors.get(rule.name, 0))
    return [Problem(rule.name, ("keys",), f"has keys: interleaved. {fault}")] if fault else []


async def review(
    mysql: MySQL,
    site: str,
    share: KeyShare,
    columns: Mapping[str, GeneratedColumn],
    strays_ms: Mapping[str, int],
    last: KeyReport,
) -> KeyReport:
    """Checks a site that runs rules with interleaved keys. `columns` and `Cursor.stray_keys` are by rule."""
    settings, report = await key_counters.read_settings(mysql), last.model_copy(update={"alarms": []})
    if fault := settings_fault(site, share, settings):
        report.alarms.append(Alarm(kind="keys_not_apart", message=fault))
    elif last.are_settings_wrong:
        report.corrected_ms = settings.read_ms
    report.are_settings_wrong = fault is not None
    for rule, generated in columns.items():
        is_recent = strays_ms.get(rule, 0) > max(report.corrected_ms, settings.read_ms - _STRAY_ALERT_MS)
        fault = await _keep_above_floor(mysql, site, generated, share.floors.get(rule, 0))
        if message := fault or (_describe_stray(site, share, generated) if is_recent else None):
            report.alarms.append(Alarm(kind="keys_not_apart", rule=rule, message=message))
    # The step holds for all tables. A rule's column may have been widened since its version was stored.
    suspects = {*last.scarce, *await _scarce(mysql, columns.values())}
    is_survey_due = not 0 <= settings.read_ms - last.surveyed_ms < _SURVEY_MS
    if suspects or is_survey_due:
        live = await key_counters.generated_columns(mysql)
        report.scarce = await _scarce(mysql, (it for it in live if is_survey_due or str(it) in suspects))
        report.surveyed_ms = settings.read_ms if is_survey_due else last.surveyed_ms
    if report.scarce:
        report.alarms.append(Alarm(kind="keys_running_out", message=_describe_scarce(site, report.scarce)))
    return report


async def _keep_above_floor(mysql: MySQL, site: str, generated: GeneratedColumn, floor: int) -> str | None:
    """Raises a counter that has fallen, as by a TRUNCATE or a restore, or whose floor has risen."""
    if not floor or (await _counter(mysql, generated) or floor + 1) > floor:
        return None
    await mysql.rows("BEGIN")
    fault = await _counter_fault(mysql, site, generated, floor)
    await mysql.rows("ROLLBACK")
    return fault


async def _counter(mysql: MySQL, generated: GeneratedColumn) -> int | None:
    """Returns a table's counter, or None if the table is gone or locked. Its rule reports that by itself."""
    try:
        return await key_counters.read_counter(mysql, generated.table)
    except MySQLError as error:
        if error.is_transient:
            raise
        return None


async def _scarce(mysql: MySQL, columns: Iterable[GeneratedColumn]) -> dict[str, int]:
    """Returns those of the columns that are running out, each with the number of keys that it has left."""
    counters = {generated: await _counter(mysql, generated) for generated in columns}
    return {
        str(generated): interleaving.keys_left(generated.column, counter)
        for generated, counter in counters.items()
        if counter and interleaving.is_running_out(generated.column, counter)
    }


def _describe_stray(site: str, share: KeyShare, generated: GeneratedColumn) -> str:
    return (
        f"A session on {_place(site)} has inserted a key into {generated.table} that is not {share.offset} plus a "
        f"multiple of {share.step}, so another site may have it too. Reconnect the applications, and check that none "
        "sets auto_increment_increment or auto_increment_offset, or chooses keys itself."
    )


def _describe_scarce(site: str, scarce: Mapping[str, int]) -> str:
    """Rounds the figures down to one digit, so that the message, which goes over the link, seldom changes."""
    worst = sorted(scarce.items(), key=lambda item: (item[1], item[0]))
    named = "; ".join(f"{name}, about {_one_digit(left):,} keys left" for name, left in worst[:_MAX_NAMED])
    more = f"; and {len(worst) - _MAX_NAMED:,} more" if len(worst) > _MAX_NAMED else ""
    return (
        f"AUTO_INCREMENT columns on {_place(site)} are running out at a step of {interleaving.STEP:,}: {named}{more}. "
        "Make each a BIGINT, with the columns that refer to it."
    )


def _one_digit(count: int) -> int:
    return int(str(count)[0].ljust(len(str(count)), "0"))


async def key_findings(mysql_dsn: str, site: str, share: KeyShare, alarms: Sequence[Alarm]) -> list[Finding]:
    """Returns `doctor`'s findings: on the settings as they are now, and on the rest as of the site's last check."""
    with closing(await MySQL.connect(mysql_dsn)) as mysql:
        fault = settings_fault(site, share, await key_counters.read_settings(mysql))
    findings = [
        _finding("error", fault)
        if fault
        else Finding("keys", "ok", f"MySQL generates keys with the step {share.step} and the offset {share.offset}.")
    ]
    findings += [_finding("error", alarm.message) for alarm in alarms if alarm.rule]
    return findings + [_finding("warning", alarm.message) for alarm in alarms if alarm.kind == "keys_running_out"]


def _finding(level: Literal["warning", "error"], text: str) -> Finding:
    """Splits a text whose first sentence is the fault, and whose others are the fix."""
    fault, _, fix = text.partition(". ")
    return Finding("keys", level, full_stop(fault), fix or None)
