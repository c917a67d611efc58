"""Starts the sandbox for the demo, creates the demo's tables, and clears away what an earlier run has left."""

from collections.abc import Collection
from pathlib import Path

import click

from hawser import __version__
from hawser.core.base.errors import HawserError
from hawser.core.rules.rulefile import RuleSource
from hawser.core.rules.rules import Rule
from hawser.sandbox.demo.driver import DemoDriver
from hawser.sandbox.demo.rows import SCOPES
from hawser.sandbox.install import list_nodes
from hawser.sandbox.layout import DATABASE, SHORE

SHIP, OTHER_SHIP = "ship-1", "ship-2"
RULES_FILE = Path(__file__).with_name("rules.yaml")
MAX_RPM = 200
"""The shore refuses an engine reading of this speed or more."""
_TABLES_FILE = Path(__file__).with_name("tables.sql")
_TABLE_COMMENT = "hawser demo"


def prepare(driver: DemoDriver) -> None:
    """Leaves a shore and at least two connected ships, with the demo's tables and no machine, job or spare in them."""
    _start_sandbox(driver)
    rules = driver.json("rules", "list")
    _refuse_taken_names(driver, {rule["name"]: rule["table"] for rule in rules})
    _retire_earlier_rules(driver, {rule["name"] for rule in rules if rule["published_version"]})
    _create_tables(driver)
    _clear_rows(driver, has_run=any(rule["name"] in SCOPES for rule in rules))
    driver.layout.demo_rules_file.write_bytes(RULES_FILE.read_bytes())


def _start_sandbox(driver: DemoDriver) -> None:
    sandbox = driver.sandbox
    # A demo leaves its sandbox running, so after an upgrade the processes may still be those of the last release.
    if sandbox.pids().get(f"{SHORE}/api") and any(
        node["client_version"] not in (None, __version__) for node in list_nodes(driver.layout)
    ):
        click.echo("The sandbox runs another release of Hawser. Stopping it, to start it with this one ...")
        sandbox.down()
    sandbox.up(ships=2)
    for ship in driver.layout.ships:
        sandbox.link(ship, up=True, rate=None, rtt=0)


def _refuse_taken_names(driver: DemoDriver, tables_by_rule: dict[str, str]) -> None:
    """Raises if the user has a table or a rule under one of the demo's names, which the demo would overwrite."""
    query = (
        "SELECT table_name FROM information_schema.tables "
        f"WHERE table_schema = DATABASE() AND table_comment <> '{_TABLE_COMMENT}'"
    )
    taken = [f'a rule "{name}"' for name in SCOPES if tables_by_rule.get(name) not in (None, f"{DATABASE}.{name}")]
    for site in driver.layout.sites:
        taken += [f"a table {DATABASE}.{name} on {site}" for (name,) in driver.sql(site, query) if name in SCOPES]
    if taken:
        raise HawserError(
            f"This sandbox has {taken[0]} that is not the demo's, and the demo needs that name.\n"
            "To give the demo a sandbox of its own, set HAWSER_SANDBOX to a new folder."
        )


def _retire_earlier_rules(driver: DemoDriver, published: Collection[str]) -> None:
    """Retires the rules of an earlier release's demo, unless the user has changed them. Their tables stay."""
    file = driver.layout.demo_rules_file
    if not file.exists():
        return
    for rule in RuleSource.read(file.name, file.read_bytes()).rules:
        if rule.name in SCOPES or rule.name not in published:
            continue
        versions = driver.json("rules", "show", rule.name)["versions"]
        if all(Rule.model_validate(version["definition"]) == rule for version in versions):
            click.echo(f'Retiring the rule "{rule.name}" of an earlier demo.')
            _close_conflicts(driver, [rule.name])
            driver.json("rules", "retire", rule.name)


def _close_conflicts(driver: DemoDriver, rules: Collection[str]) -> None:
    """Decides these rules' conflicts for the shore, and returns once the verdicts are applied."""
    driver.json("wait")
    waiting = driver.json("conflicts", "list", "--state", "AWAITING_MANUAL")
    conflicted = {conflict["rule"] for conflict in waiting if conflict["rule"] in rules}
    for rule in sorted(conflicted):
        driver.json("conflicts", "resolve", "--rule", rule, "--take", "shore", "--reason", "The demo starts again.")
    if conflicted:
        driver.json("wait")


def _create_tables(driver: DemoDriver) -> None:
    for site in driver.layout.sites:
        for statement in filter(str.strip, _TABLES_FILE.read_text("utf-8").split(";")):
            driver.sql(site, statement)
    # Only the shore has this constraint, so that the demo can end with a change that is rejected.
    constraint = "SELECT 1 FROM information_schema.table_constraints WHERE constraint_name = 'rpm_in_range'"
    if not driver.sql(SHORE, constraint):
        driver.sql(SHORE, f"ALTER TABLE engine_reading ADD CONSTRAINT rpm_in_range CHECK (rpm < {MAX_RPM})")


def _clear_rows(driver: DemoDriver, has_run: bool) -> None:
    """Deletes an earlier run's rows. The plausible readings stay, because deleting thousands would take a while."""
    if has_run:
        click.echo("Clearing the rows of the last run ...")
        # A run that was interrupted may have left its limit.
        driver.json("nodes", "set", SHIP, "--up-limit", "off")
        _close_conflicts(driver, SCOPES)
    # The ships get the shore's deletes. Their own find rows only if a rule has been retired.
    for site in driver.layout.sites:
        for table in ("job_note", "job", "machine", "spare"):
            driver.sql(site, f"DELETE FROM {table}")
        driver.sql(site, f"DELETE FROM engine_reading WHERE rpm >= {MAX_RPM}")
        if has_run and site == SHORE:
            driver.json("wait")
