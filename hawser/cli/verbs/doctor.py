"""`hawser doctor`: checks the set-up of one MySQL server, or of the whole shore."""

import asyncio
import os
from pathlib import Path

import click

from hawser.core.base.findings import Finding
from hawser.sandbox.location import sandbox_folder
from hawser.store.db import db_queries
from hawser.terminal import config_option, json_option, print_findings


@click.command()
@click.option("--mysql", metavar="DSN", help="Check only this server: mysql://user:password@host:port")
@config_option
@json_option
def doctor(mysql: str | None, config: Path | None, as_json: bool) -> None:
    from hawser.site.capture.preflight import check_mysql

    print_findings(asyncio.run(check_mysql(mysql) if mysql else _check_shore(shore_config(config))), as_json)


def shore_config(given: Path | None) -> Path | None:
    """Returns the shore's settings file: the given one, or the sandbox's if the user has supplied no settings."""
    in_sandbox = sandbox_folder() / "shore" / "hawser.toml"
    return in_sandbox if not given and "HAWSER_MYSQL_DSN" not in os.environ and in_sandbox.exists() else given


async def _check_shore(config: Path | None) -> list[Finding]:
    from activities.worker.temporal import check_temporal
    from hawser.settings import ShoreSettings
    from hawser.shore.shore_keys import shore_key_findings
    from hawser.site.capture.preflight import check_intake, check_site, findings_or_error
    from hawser.store.db.database import Database
    from hawser.store.downlink.emission import capture_status

    settings = ShoreSettings.load(config)

    async def check_postgres() -> list[Finding]:
        async with Database.open(settings.postgres_dsn.get_secret_value()) as database, database.session() as session:
            if await session.stored_format() < Database.FORMAT:
                return [
                    Finding("postgres", "error", "PostgreSQL's tables are out of date.", "Run `hawser shore init`.")
                ]
            findings = [Finding("postgres", "ok", "PostgreSQL's tables are up to date.")]
            if await db_queries.may_alter_audit(session):
                fix = "Let another account own the tables: set postgres_owner_dsn, and run `hawser shore init`."
                findings.append(Finding("audit", "warning", "Hawser's own account can alter the audit trail.", fix))
            keys = shore_key_findings(session, settings.mysql_dsn.get_secret_value())
            findings += await findings_or_error("keys", keys, "Start MySQL.")
            return findings + check_intake(await capture_status(session))

    return [
        *await check_site(settings.mysql_dsn.get_secret_value(), settings.kafka, settings.capture_url),
        *await findings_or_error("postgres", check_postgres(), "Start it, or correct the setting `postgres_dsn`."),
        *await findings_or_error(
            "temporal", check_temporal(settings), "Start it, or correct the setting `temporal_address`."
        ),
    ]
