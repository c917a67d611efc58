"""`hawser shore`: initialises the shore, and recovers it after a restore."""

import asyncio
from pathlib import Path

import click

from hawser.cli.output import print_result, reason_option
from hawser.terminal import config_option, json_option, print_json


@click.group()
def shore() -> None:
    pass


@shore.command()
@click.option("--new-token", is_flag=True, help="Replace the administrator's token.")
@click.option("--no-token", is_flag=True, help="Make no administrator, as in a job whose log is kept.")
@config_option
@json_option
def init(new_token: bool, no_token: bool, config: Path | None, as_json: bool) -> None:
    """Migrate PostgreSQL, register with Temporal and make the first administrator. It is safe to repeat."""
    token = asyncio.run(_initialise(config, new_token, no_token))
    if as_json:
        print_json({"token": token})
    elif token:
        click.echo(f"The shore is ready. The administrator's token is shown only now:\n\n  export HAWSER_TOKEN={token}")
    else:
        click.echo("The shore is up to date.")


@shore.command()
@reason_option
@json_option
def recover(reason: str, as_json: bool) -> None:
    """Go on after a restore of the shore's PostgreSQL."""
    from hawser.cli.client import Api
    from hawser.core.operator.operating import Justification

    justification = Api().call("POST", "/shore/recover", Justification, Justification.model_construct(reason=reason))
    text = "The shore goes on from here, and each rule heals as its ships call. To follow that: hawser loads list"
    print_result(justification, as_json, text)


async def _initialise(config: Path | None, new_token: bool, no_token: bool) -> str | None:
    """Migrates PostgreSQL and registers with Temporal. Returns the administrator's token, if it has made one."""
    from activities.worker import temporal
    from hawser.settings import ShoreSettings
    from hawser.store.db.database import Database
    from hawser.store.operator import people

    settings = ShoreSettings.load(config)
    async with Database.open(settings.postgres_dsn.get_secret_value()) as database:
        if settings.postgres_owner_dsn:
            async with Database.open(settings.postgres_owner_dsn.get_secret_value()) as owner:
                await owner.migrate(await database.role())
        else:
            await database.migrate()
        await temporal.ensure_namespace(settings)
        async with database.transaction() as session:
            return None if no_token else await people.add_administrator(session, new_token)
