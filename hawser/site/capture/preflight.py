"""Read-only checks of a site for `doctor`. They look for anything that would make the capture silently wrong."""

import re
from collections.abc import Awaitable, Mapping
from importlib.resources import files

from hawser.core.apply.triggers import HOW_TO_GUARD
from hawser.core.base.errors import HawserError, full_stop
from hawser.core.base.findings import Finding
from hawser.core.base.units import format_duration
from hawser.core.capture.cursor import describe_unlogged
from hawser.core.link.protocol import CaptureStatus
from hawser.core.rows.schema import Trigger
from hawser.site.capture import kafka
from hawser.site.capture.connect import ConnectClient, captures_database
from hawser.site.mysql.connection import MySQL, MySQLError, MySQLPool
from hawser.site.mysql.grants import SCHEMA_FORMAT
from hawser.site.mysql.markers import retention_seconds
from hawser.site.mysql.triggers import read_triggers

_WEEK_SECONDS = 7 * 86400
# Here and for the topic, each setting has its wanted value, and the consequence of any other.
_WANTED_VARIABLES = {
    "log_bin": ("ON", "nothing can be captured"),
    "binlog_format": ("ROW", "writes logged as statements are not captured"),
    "binlog_row_image": ("FULL", "rows are logged in part"),
    "binlog_row_metadata": ("FULL", "rows that are written between two ALTERs in a row may have to be compared"),
    "binlog_row_value_options": ("", "JSON updates are logged in part"),
    "binlog_transaction_compression": ("OFF", "changes share a position and look like repeats"),
    "sync_binlog": ("1", "a power cut can lose committed changes from the binlog"),
    "innodb_flush_log_at_trx_commit": ("1", "a power cut can undo changes that were already synced"),
}
_ONLY_ADVISED = ("binlog_row_metadata", "sync_binlog", "innodb_flush_log_at_trx_commit")
_WANTED_TOPIC_SETTINGS = {
    "partitions": ("1", "commit order is lost"),
    "retention.ms": ("-1", "an old backlog is deleted"),
    "retention.bytes": ("-1", "a large backlog is deleted"),
    "cleanup.policy": ("delete", "changes are compacted away"),
    "flush.messages": ("1", "a power cut loses records"),
    "message.timestamp.type": ("LogAppendTime", "a step of the clock stops the capture"),
    "max.message.bytes": ("67108864", "a large row stops the capture"),
}
_TUNABLE_PREFIXES = ("poll.", "max.queue.", "retriable.", "schema.history.internal.kafka.", "topic.prefix")
_SYSTEM_SCHEMAS = "('mysql', 'sys', 'information_schema', 'performance_schema')"


async def findings_or_error(check: str, findings: Awaitable[list[Finding]], fix: str) -> list[Finding]:
    """Returns the findings of a check, or one error finding if its server cannot be asked."""
    try:
        return await findings
    except HawserError as error:
        return [Finding(check, "error", full_stop(str(error)), fix)]


async def check_site(mysql_dsn: str, kafka_address: str, capture_url: str) -> list[Finding]:
    return [
        *await check_mysql(mysql_dsn),
        *await findings_or_error("kafka", _check_kafka(kafka_address), "Start Kafka, or correct the setting `kafka`."),
        *await findings_or_error(
            "capture", _check_capture(capture_url), "Start it, or correct the setting `capture_url`."
        ),
    ]


async def check_mysql(dsn: str) -> list[Finding]:
    async def check() -> list[Finding]:
        pool = MySQLPool(dsn)
        async with pool.connection() as mysql:
            variables = {row[0]: row[1] for row in await mysql.texts("SHOW GLOBAL VARIABLES")}
            findings = [*_check_variables(variables), await _check_retention(mysql, variables)]
            findings += [
                *await _check_filters(mysql, variables),
                *await _check_usage(mysql),
                *await _check_schema(mysql),
            ]
        pool.close()
        return findings

    return await findings_or_error("mysql", check(), "Start MySQL, or correct its address and account.")


def _check_variables(variables: Mapping[str, str]) -> list[Finding]:
    version = variables["version"]
    findings = [
        Finding("version", "ok", f"MySQL is {version}.")
        if version.startswith("8.4.") or (version.startswith("8.0.") and int(re.split(r"\D", version)[2]) >= 20)
        else Finding("version", "error", f"MySQL is {version}.", "Use MySQL 8.4, or 8.0.20 or a later 8.0.")
    ]
    for name, (wanted, consequence) in _WANTED_VARIABLES.items():
        actual = variables.get(name, wanted)
        if actual == wanted:
            findings.append(Finding(name, "ok", f"{name} is {wanted or 'empty'}."))
            continue
        fix = f"SET PERSIST {name} = {wanted if wanted.isdigit() else repr(wanted)}; then reconnect the applications."
        findings.append(
            Finding(
                name,
                "warning" if name in _ONLY_ADVISED else "error",
                f"{name} is {actual}, so {consequence}.",
                "Remove skip-log-bin from my.cnf and restart MySQL." if name == "log_bin" else fix,
            )
        )
    if int(variables["max_allowed_packet"]) < 64 << 20:
        message = "max_allowed_packet is under 64 MiB, so a large row blocks its rule."
        findings.append(Finding("max_allowed_packet", "warning", message, "SET PERSIST max_allowed_packet = 67108864;"))
    return findings


async def _check_retention(mysql: MySQL, variables: Mapping[str, str]) -> Finding:
    name = "binlog_expire_logs_seconds"
    kept_seconds = await retention_seconds(mysql)
    if variables.get("basedir", "").startswith("/rdsdbbin/"):
        message = "This is Amazon RDS, which by default keeps no binlog, and does not show this account its setting."
        return Finding(name, "warning", message, "CALL mysql.rds_set_configuration('binlog retention hours', 168);")
    message = f"Binlog retention ({name}) is {format_duration(kept_seconds) if kept_seconds else 'unlimited'}"
    if kept_seconds and kept_seconds < _WEEK_SECONDS:
        message += ": a capture that is down for longer loses changes."
        return Finding(name, "warning", message, f"SET PERSIST {name} = {30 * 86400};")
    return Finding(name, "ok", f"{message}.")


async def _check_filters(mysql: MySQL, variables: Mapping[str, str]) -> list[Finding]:
    """Checks whether MySQL leaves databases out of its binlog, if this account may ask.

    Hawser's own account may not. The capture's account asks at each start, and intake reports the answer.
    """
    statement = "SHOW MASTER STATUS" if variables["version"].startswith("8.0.") else "SHOW BINARY LOG STATUS"
    try:
        rows = await mysql.texts(statement)
    except MySQLError as error:
        if error.is_transient:
            raise
        return []
    # The third and fourth cells are Binlog_Do_DB and Binlog_Ignore_DB.
    if not rows or not any(rows[0][2:4]):
        return []
    only, ignored = (set(filter(None, names.split(","))) for names in rows[0][2:4])
    visible = await mysql.texts(
        f"SELECT schema_name FROM information_schema.schemata WHERE schema_name NOT IN {_SYSTEM_SCHEMAS}"
    )
    left_out = sorted(name for (name,) in visible if (name not in only if only else name in ignored))
    fix = "No action is needed if no rule uses those databases."
    return [Finding("binlog filters", "error", describe_unlogged(left_out), fix)] if left_out else []


async def _check_usage(mysql: MySQL) -> list[Finding]:
    """Checks for XA transactions, for tables that are not InnoDB, and for an administrator's account."""
    xa = (await mysql.texts("SHOW GLOBAL STATUS LIKE 'Com_xa_prepare'"))[0][1]
    findings = [
        Finding("xa", "ok", "No XA transaction since MySQL started.")
        if xa == "0"
        else Finding(
            "xa",
            "warning",
            f"XA is in use ({xa} prepared since MySQL started). A write to a synced table in one halts its rule.",
            "Keep synced tables out of XA transactions.",
        )
    ]
    others = await mysql.texts(
        "SELECT CONCAT(table_schema, '.', table_name, ' (', engine, ')') FROM information_schema.tables"
        f" WHERE engine <> 'InnoDB' AND table_schema NOT IN {_SYSTEM_SCHEMAS} LIMIT 20"
    )
    if others:
        message = f"These tables have no transactions and cannot be synced: {', '.join(row[0] for row in others)}."
        findings.append(Finding("engines", "warning", message, "ALTER TABLE ... ENGINE = InnoDB;"))
    else:
        findings.append(Finding("engines", "ok", "Every table that this account can see is InnoDB."))
    privileges = await mysql.texts("SHOW GRANTS")
    if any(re.match(r"GRANT .*\b(ALL|SUPER|CREATE USER|DROP|FILE)\b.* ON \*\.\*", row[0]) for row in privileges):
        fix = "Run Hawser with the accounts of `hawser grants`."
        findings.append(Finding("account", "warning", "This account is an administrator.", fix))
    return findings


async def _check_schema(mysql: MySQL) -> list[Finding]:
    """Checks the format of the `hawser` schema, and warns of triggers."""
    try:
        version = int((await mysql.texts("SELECT MAX(version) FROM hawser.format"))[0][0] or 0)
        triggers = await read_triggers(mysql)
    except MySQLError as error:
        if error.is_transient:
            raise
        message = "The hawser schema is missing, or this account cannot use it. Triggers could not be checked."
        return [Finding("schema", "warning", message, "Run the SQL that `hawser grants` prints.")]
    findings = [
        Finding("schema", "ok", f"The hawser schema has format {version}.")
        if version >= SCHEMA_FORMAT
        else Finding("schema", "error", "The hawser schema is out of date.", "Run the SQL that `hawser grants` prints.")
    ]
    return [*findings, _trigger_finding([trigger for trigger in triggers if trigger.table.database != "sys"])]


def _trigger_finding(triggers: list[Trigger]) -> Finding:
    """Warns of the triggers that have an effect, and do not test @hawser_applying. Only a rule can show more."""
    if not all(trigger.is_known for trigger in triggers):
        message = "The hawser schema is of release 0.1.0, so Hawser cannot read what the triggers do."
        return Finding("triggers", "warning", message, "Run the SQL that `hawser grants` prints.")
    acting = [it for it in triggers if not it.is_guarded and (it.overwrites or it.writes or it.calls)]
    if not acting:
        return Finding("triggers", "ok", "No trigger acts on synced rows." if triggers else "No table has a trigger.")
    names = ", ".join(f"{trigger.name} on {trigger.table}" for trigger in acting[:20])
    message = f"These triggers also fire for synced rows, and act twice if both ends have them: {names}."
    return Finding("triggers", "warning", message, HOW_TO_GUARD.replace("Create it", "Create each"))


async def _check_kafka(address: str) -> list[Finding]:
    settings = await kafka.topic_settings(address)
    if not settings:
        return [Finding("kafka", "error", f"Kafka has no topic {kafka.TOPIC}.", "Start the capture; it makes it.")]
    return [
        Finding(
            f"kafka {name}",
            "error",
            f"Kafka's topic {kafka.TOPIC} has {name}={settings.get(name)}, so {consequence}.",
            f"Set it to {wanted}, as infra/cdc/kafka.properties does.",
        )
        for name, (wanted, consequence) in _WANTED_TOPIC_SETTINGS.items()
        if settings.get(name) != wanted
    ] or [Finding("kafka", "ok", "Kafka keeps the backlog in order, durably and with no time limit.")]


async def _check_capture(url: str) -> list[Finding]:
    """Checks that the capture runs, and that its settings are those of Hawser's template."""
    connect = ConnectClient(url)
    settings = await connect.settings()
    template = files("hawser").joinpath("cdc/connector.properties").read_text("utf-8")
    findings = [
        Finding(
            f"capture {name}",
            "error",
            f"The capture has {name}={settings.get(name, '')}, so changes can be missed or altered.",
            f"Set {name}={wanted} and restart it.",
        )
        for name, wanted in re.findall(r"^([\w.]+)=([^$\n]*)$", template, re.MULTILINE)
        if settings.get(name) != wanted and not name.startswith(_TUNABLE_PREFIXES)
    ]
    if not captures_database(settings, "hawser"):
        fix = "Add hawser to database.include.list and restart it."
        findings.append(Finding("capture markers", "error", "The capture leaves out the hawser schema.", fix))
    if failure := await connect.failure():
        findings.append(Finding("capture", "error", failure, "Fix the cause, and restart the capture."))
    return findings or [Finding("capture", "ok", "The capture is running, with exact settings.")]


def check_intake(status: CaptureStatus) -> list[Finding]:
    """Checks that intake is reading. The capture can be running while its records cannot be used."""
    if status.state not in ("blocked", "failed", "stalled"):
        return []
    return [Finding("intake", "error", f"Changes are not being read. {status.reason}", "See docs/recovery.md.")]
