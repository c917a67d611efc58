"""Reads the demo's rows from each site, to print them and to compare each ship with the shore."""

from collections.abc import Mapping

import click

from hawser.sandbox.demo.driver import DemoDriver, Rows
from hawser.sandbox.layout import SHORE

_OWN_MACHINES = "SELECT id FROM machine WHERE ship_id = {ship_id}"
SCOPES = {
    "ship": "id = {ship_id}",
    "machine": "ship_id = {ship_id}",
    "job": f"machine_id IN ({_OWN_MACHINES})",
    "job_note": f"job_id IN (SELECT id FROM job WHERE machine_id IN ({_OWN_MACHINES}))",
    "spare": "ship_id = {ship_id}",
    "engine_reading": "ship_id = {ship_id}",
}
"""For each table, parents first, the SQL condition that selects one ship's rows."""


def ship_id(ship: str) -> int:
    """Returns the key of a sandbox's ship in the table `ship`, which is the number in its name."""
    return int(ship.removeprefix("ship-"))


def count_readings(driver: DemoDriver, site: str, ship: str) -> int:
    return int(driver.value(site, f"SELECT COUNT(*) FROM engine_reading WHERE ship_id = {ship_id(ship)}"))


def print_machines(driver: DemoDriver, site: str) -> None:
    """Prints all the machines that a site has, each with its jobs and their notes."""
    jobs = driver.sql(site, "SELECT machine_id, id, title, status FROM job ORDER BY id")
    notes = driver.sql(site, "SELECT job_id, id, body FROM job_note ORDER BY id")
    click.echo(f"{site} has:")
    for machine, name in driver.sql(site, "SELECT id, name FROM machine ORDER BY id"):
        click.echo(f"  machine {machine}: {name}")
        for _, job, title, status in (row for row in jobs if row[0] == machine):
            click.echo(f"    job {job}: {title} ({status})")
            for _, note, body in (row for row in notes if row[0] == job):
                click.echo(f"      note {note}: {body}")


def find_differences(on_ship: Mapping[str, Rows], on_shore: Mapping[str, Rows]) -> dict[str, list[int]]:
    """Returns, by table, the first few keys of the rows that one end lacks or has differently."""
    keys = {table: sorted({row[0] for row in set(on_ship[table]) ^ set(on_shore[table])}) for table in on_shore}
    return {table: differing[:5] for table, differing in keys.items() if differing}


def check_each_ship_has_its_own(driver: DemoDriver) -> None:
    """Compares all that each ship has with the rows that belong to it on the shore, value by value."""
    differences: dict[str, list[int]] = {}
    counts = []
    for ship in driver.layout.ships:
        on_ship = {table: driver.sql(ship, f"SELECT * FROM {table}") for table in SCOPES}
        on_shore = {
            table: driver.sql(SHORE, f"SELECT * FROM {table} WHERE {scope.format(ship_id=ship_id(ship))}")
            for table, scope in SCOPES.items()
        }
        differences |= {f"{table} on {ship}": keys for table, keys in find_differences(on_ship, on_shore).items()}
        counts.append(f"{sum(map(len, on_ship.values())):,} on {ship}")
    claim = f"each ship has its own rows as the shore has them, and no others: {', '.join(counts)}."
    driver.check(claim, differences or "no difference", "no difference")
