"""The shore's part in interleaved keys: it checks its own MySQL, and tells the ships which keys may be taken."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal

from hawser.core.base.errors import Problem
from hawser.core.base.findings import Finding
from hawser.core.link.key_report import KeyReport
from hawser.core.operator.alerts import Trouble
from hawser.core.rows.changes import SHORE
from hawser.core.rows.interleaving import SHORE_OFFSET, KeyShare, is_ample, keys_left, next_multiple
from hawser.core.rows.schema import Kind
from hawser.core.rules.versions import CandidateVersion
from hawser.site.capture import key_checks
from hawser.site.capture.key_checks import generated_key, interleaves
from hawser.site.mysql import key_counters
from hawser.site.mysql.connection import MySQL, MySQLError, MySQLPool
from hawser.site.mysql.key_counters import GeneratedColumn
from hawser.store.db import journal
from hawser.store.db.database import Channel, Database, Session
from hawser.store.downlink import emission
from hawser.store.operator import operator_queries
from hawser.store.rules import key_queries, rule_queries
from hawser.store.rules.assignments import read_version

SHORE_SHARE = KeyShare(offset=SHORE_OFFSET)


async def key_problems(mysql: MySQL, candidates: Iterable[CandidateVersion], publishing: bool) -> list[Problem]:
    """Checks the shore for rules with interleaved keys. Wrong settings stop a publication, but not a draft."""
    problems, generating = [], []
    for rule, table in candidates:
        if generated := generated_key(rule, table, "shore"):
            problems += key_checks.size_problems(rule, generated, SHORE)
            generating.append(rule.name)
    if generating and (fault := key_checks.settings_fault(SHORE, SHORE_SHARE, await key_counters.read_settings(mysql))):
        message = f"has keys: interleaved{'' if publishing else ', and cannot be published yet'}. {fault}"
        problems.append(Problem(generating[0], ("keys",), message, warning=not publishing))
    return problems


async def small_columns(pool: MySQLPool) -> dict[str, int]:
    """Returns how many keys the step leaves each column that is smaller than BIGINT. Returns none if MySQL is down."""
    with suppress(MySQLError):
        async with pool.connection() as mysql:
            small = (it for it in await key_counters.generated_columns(mysql) if not is_ample(it.column))
            return {str(it): keys_left(it.column, await key_counters.read_counter(mysql, it.table)) for it in small}
    return {}


async def record_floors(session: Session, mysql: MySQL, candidates: Iterable[CandidateVersion]) -> None:
    """Stores a value above each rule's keys on the shore, and offers it to the ships.

    A ship has only its own rows, so its counter could otherwise meet a key that was made before the interleaving.
    """
    for rule, table in (candidate for candidate in candidates if interleaves(candidate.rule)):
        listed = [table[item.target] for item in rule.columns if item.ship]
        integers = [column for column in listed if column.name in table.key and column.kind is Kind.INTEGER]
        generated = [column for column in integers if column.auto_increment] or integers
        highest = max([await key_counters.highest_key(mysql, table.name, it.name) for it in generated], default=0)
        await rule_queries.lock_rules(session)
        if nodes := await key_queries.set_floor(session, rule.name, Decimal(highest and next_multiple(highest - 1))):
            await rule_queries.lock_nodes(session, None)
            await rule_queries.raise_revisions(session, nodes)
            await session.notify(Channel.POLLS, *nodes)


async def _published(session: Session) -> list[CandidateVersion]:
    return list(map(read_version, await key_queries.interleaved_versions(session)))


def _generated_keys(versions: Sequence[CandidateVersion]) -> dict[str, GeneratedColumn]:
    return {rule.name: generated for rule, table in versions if (generated := generated_key(rule, table, "shore"))}


async def review_shore(database: Database, pool: MySQLPool) -> None:
    """Checks the shore's MySQL, updates its alerts and renews the floors, unless another worker has just done so."""
    async with database.session() as session:
        if not await operator_queries.claim_period(session, "keys", timedelta(seconds=key_checks.CHECK_SECONDS - 1)):
            return
        versions, last = (
            await _published(session),
            KeyReport.model_validate(await key_queries.shore_key_report(session)),
        )
        outdated = await key_queries.outdated_floors(session) if versions else []
        cursor, _ = await emission.read_cursor(session)
    report = KeyReport()
    if columns := _generated_keys(versions):
        async with pool.connection() as mysql:
            report = await key_checks.review(mysql, SHORE, SHORE_SHARE, columns, cursor.stray_keys, last)
    if report != last:
        async with database.transaction() as session:
            await key_queries.set_shore_key_report(session, report.model_dump(mode="json"))
            conditions = [Trouble(kind=it.kind, rule=it.rule, message=it.message) for it in report.alarms]
            await journal.set_alerts(session, None, "^keys_", conditions, only_shore=True)
    for version in (version for version in versions if version.rule.name in outdated):
        async with pool.connection() as mysql, database.transaction() as session:
            try:
                await record_floors(session, mysql, [version])
            except MySQLError as error:
                # A table that is gone or locked blocks its rule, which reports that.
                if error.is_transient:
                    raise


async def shore_key_findings(session: Session, mysql_dsn: str) -> list[Finding]:
    """Returns `doctor`'s findings on the shore's keys, if a published rule needs them interleaved."""
    if not _generated_keys(await _published(session)):
        return []
    report = KeyReport.model_validate(await key_queries.shore_key_report(session))
    return await key_checks.key_findings(mysql_dsn, SHORE, SHORE_SHARE, report.alarms)
