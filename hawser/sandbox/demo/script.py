"""The demo's steps. Each one writes as the application would, and then checks its claims against the databases."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from random import gauss

import click

from hawser.core.base.errors import HawserError
from hawser.sandbox.demo.driver import DemoDriver, Rows
from hawser.sandbox.demo.preparation import OTHER_SHIP, SHIP, prepare
from hawser.sandbox.demo.rows import SCOPES, check_each_ship_has_its_own, count_readings, print_machines, ship_id
from hawser.sandbox.install import run_json
from hawser.sandbox.layout import SHORE
from hawser.sandbox.sandbox import Sandbox
from hawser.sandbox.servers import HAWSER_SHIP

_OFFLINE_READINGS = 2000
_SLOW_READINGS = 12_000
_WAIT_SECONDS = 120
_FILTERS_IN_STOCK, _FILTERS_USED, _FILTERS_DELIVERED = 10, 3, 5


@dataclass(frozen=True)
class _FirstRows:
    """The keys that the shore has generated for the first ship's rows, which differ from run to run."""

    engine: int
    pump: int
    filter_job: int
    injector_job: int
    filters: int


def run_demo(sandbox: Sandbox) -> None:
    driver = DemoDriver(sandbox)
    prepare(driver)
    rows = _start_syncing(driver)
    _show_outage(driver, rows)
    _show_move(driver, rows)
    _show_priorities(driver, rows)
    _show_clash(driver, rows)
    _leave_exercise(driver)
    _print_next_steps(driver, rows)


def _start_syncing(driver: DemoDriver) -> _FirstRows:
    driver.print_heading("1. An office on the shore and two ships run the same maintenance application.")
    click.echo("A ship has machines, spares and engine readings. A machine has jobs, and a job has notes.")
    click.echo("Jobs and notes have no column that names the ship, so their rules say that they follow their parents.")
    click.echo(f"To keep AUTO_INCREMENT keys apart, each site runs the SQL of `{driver.command} nodes keys SITE`:")
    definitions = _read_definitions(driver)
    for site in driver.layout.sites:
        keys = driver.json("nodes", "keys", site)
        driver.sql(site, keys["sql"], user="root")
        click.echo(f"{site:>6}> {keys['sql'].splitlines()[-1]}")
    rows = _insert_first_rows(driver)
    for ship in driver.layout.ships:
        driver.hawser("nodes", "set", ship, "--attr", f"ship_id={ship_id(ship)}")
    driver.hawser("rules", "apply", str(driver.layout.demo_rules_file), "--publish", "--wait")
    driver.json("wait")
    for ship in (SHIP, OTHER_SHIP):
        print_machines(driver, ship)
    check_each_ship_has_its_own(driver)
    driver.check("Hawser has added no column and no trigger to any table.", _read_definitions(driver), definitions)
    return rows


def _read_definitions(driver: DemoDriver) -> dict[str, Rows]:
    """Returns the names of the columns and the triggers in each site's database."""
    query = (
        "SELECT table_name, column_name FROM information_schema.columns WHERE table_schema = DATABASE() UNION "
        "SELECT event_object_table, trigger_name FROM information_schema.triggers WHERE trigger_schema = DATABASE()"
    )
    return {site: sorted(driver.sql(site, query)) for site in driver.layout.sites}


def _insert_first_rows(driver: DemoDriver) -> _FirstRows:
    def insert(into: str, *values: str | int) -> int:
        return driver.write(SHORE, f"INSERT INTO {into} VALUES {values}", shown=False)

    for ship in driver.layout.ships:
        driver.sql(SHORE, f"INSERT IGNORE INTO ship VALUES ({ship_id(ship)}, '{ship}')")
    machine, job, spare = "machine (ship_id, name)", "job (machine_id, title)", "spare (ship_id, name, quantity)"
    engine, pump = (insert(machine, ship_id(SHIP), name) for name in ("Main engine", "Portable pump"))
    filter_job, injector_job = (
        insert(job, engine, title) for title in ("Change the fuel filter", "Test the injectors")
    )
    insert("job_note (job_id, body)", insert(job, pump, "Replace the shaft seal"), "The seal drips at full load")
    insert(job, insert(machine, ship_id(OTHER_SHIP), "Deck crane"), "更换钢丝绳")
    insert(spare, ship_id(OTHER_SHIP), "Wire rope", 2)
    filters = insert(spare, ship_id(SHIP), "Fuel filter", _FILTERS_IN_STOCK)
    return _FirstRows(engine, pump, filter_job, injector_job, filters)


def _show_outage(driver: DemoDriver, rows: _FirstRows) -> None:
    driver.print_heading(f"2. The satellite link of {SHIP} is cut. Its crew and the office both keep working.")
    applied_before, readings_before = _applied_readings(driver), count_readings(driver, SHORE, SHIP)
    driver.hawser("sandbox", "link", SHIP, "down")
    new_job = "INSERT INTO job (machine_id, title) VALUES"
    crews_job = driver.write(SHIP, f"{new_job} ({rows.pump}, 'Clean the strainer')")
    driver.write(SHIP, f"INSERT INTO job_note (job_id, body) VALUES ({crews_job}, 'It is full of sand')")
    offices_job = driver.write(SHORE, f"{new_job} ({rows.engine}, 'Take an oil sample')")
    driver.write(SHIP, f"UPDATE job SET status = 'started' WHERE id = {rows.filter_job}")
    driver.write(SHORE, f"UPDATE job SET title = 'Change all fuel filters' WHERE id = {rows.filter_job}")
    driver.write(SHIP, f"UPDATE spare SET quantity = quantity - {_FILTERS_USED} WHERE id = {rows.filters}")
    driver.write(SHORE, f"UPDATE spare SET quantity = quantity + {_FILTERS_DELIVERED} WHERE id = {rows.filters}")
    _insert_readings(driver, _OFFLINE_READINGS)
    _await(driver, "The ship client has not stored the changes.", lambda: _backlog(driver) >= _OFFLINE_READINGS + 4)
    arrived = count_readings(driver, SHORE, SHIP) - readings_before
    driver.check(
        f"{SHIP} holds {_backlog(driver):,} changes on disk, and the shore has none of the new readings.", arrived, 0
    )

    driver.print_heading("3. The link returns. Both ends' work is kept, and nobody has to decide anything.")
    driver.hawser("sandbox", "link", SHIP, "up", "--rate", "128KiB/s", "--rtt", "600ms")
    driver.hawser("wait")
    _check_on_both_ends(
        driver,
        f"the two new jobs got different keys: {crews_job} on the ship, and {offices_job} on the shore.",
        f"SELECT COUNT(*) FROM job WHERE id IN ({crews_job}, {offices_job})",
        (2,),
    )
    _check_on_both_ends(
        driver,
        f"the edits of job {rows.filter_job} are merged. Both ends have the office's title and the crew's status.",
        f"SELECT title, status FROM job WHERE id = {rows.filter_job}",
        ("Change all fuel filters", "started"),
    )
    left = _FILTERS_IN_STOCK - _FILTERS_USED + _FILTERS_DELIVERED
    _check_on_both_ends(
        driver,
        f"the counter adds up. Both ends have {_FILTERS_IN_STOCK} - {_FILTERS_USED} + {_FILTERS_DELIVERED} = {left} "
        "fuel filters.",
        f"SELECT quantity FROM spare WHERE id = {rows.filters}",
        (left,),
    )
    driver.check("no conflict waits for a person.", _waiting_conflicts(driver), [])
    _check_applied_once(driver, _OFFLINE_READINGS, applied_before, readings_before)
    check_each_ship_has_its_own(driver)


def _show_move(driver: DemoDriver, rows: _FirstRows) -> None:
    driver.print_heading(f"4. The office moves the pump to {OTHER_SHIP} with one UPDATE. Its jobs and notes follow it.")
    query = (
        "SELECT COUNT(DISTINCT machine.id), COUNT(DISTINCT job.id), COUNT(job_note.id) FROM machine "
        f"LEFT JOIN job ON machine_id = machine.id LEFT JOIN job_note ON job_id = job.id WHERE machine.id = {rows.pump}"
    )
    ((_, jobs, notes),) = driver.sql(SHIP, query)
    driver.write(SHORE, f"UPDATE machine SET ship_id = {ship_id(OTHER_SHIP)} WHERE id = {rows.pump}")
    driver.hawser("wait")
    for ship in (SHIP, OTHER_SHIP):
        print_machines(driver, ship)
    driver.check(
        f"the pump, its {jobs} jobs and their {notes} notes have left {SHIP}, and are on {OTHER_SHIP}.",
        [driver.sql(ship, query) for ship in (SHIP, OTHER_SHIP)],
        [[(0, 0, 0)], [(1, jobs, notes)]],
    )
    check_each_ship_has_its_own(driver)


def _show_priorities(driver: DemoDriver, rows: _FirstRows) -> None:
    driver.print_heading(f"5. Now {SHIP} may send only 4 KiB/s. An urgent job overtakes a backlog of readings.")
    applied_before, readings_before = _applied_readings(driver), count_readings(driver, SHORE, SHIP)

    def arrived() -> int:
        return count_readings(driver, SHORE, SHIP) - readings_before

    driver.hawser("nodes", "set", SHIP, "--up-limit", "4KiB/s", "--wait")
    _insert_readings(driver, _SLOW_READINGS)
    _await(driver, "The readings have formed no backlog.", lambda: _backlog(driver) >= _SLOW_READINGS // 2)
    started = time.monotonic()
    job = driver.write(SHIP, f"INSERT INTO job (machine_id, title) VALUES ({rows.engine}, 'Stop the fuel leak')")
    _await(driver, "The job has not arrived.", lambda: driver.sql(SHORE, f"SELECT 1 FROM job WHERE id = {job}"))
    seconds = time.monotonic() - started
    behind = _SLOW_READINGS - arrived()
    driver.check(
        f"the job is on the shore after {seconds:.1f} s, ahead of {behind:,} older readings.", behind > 0, True
    )

    driver.print_heading("6. The link breaks in the middle of that backlog. No reading is lost, and none counts twice.")
    _await(driver, "No reading has arrived.", arrived)
    driver.hawser("sandbox", "link", SHIP, "down")
    so_far = arrived()
    driver.check(f"only {so_far:,} of the {_SLOW_READINGS:,} readings have arrived.", so_far < _SLOW_READINGS, True)
    driver.hawser("nodes", "set", SHIP, "--up-limit", "off")
    driver.hawser("sandbox", "link", SHIP, "up")
    driver.hawser("wait")
    _check_applied_once(driver, _SLOW_READINGS, applied_before, readings_before)
    check_each_ship_has_its_own(driver)


def _show_clash(driver: DemoDriver, rows: _FirstRows) -> None:
    driver.print_heading(
        "7. With the link cut, both ends change the same column. That is a clash, so a person decides."
    )
    driver.hawser("sandbox", "link", SHIP, "down")
    driver.write(SHIP, f"UPDATE job SET status = 'done' WHERE id = {rows.injector_job}")
    driver.write(SHORE, f"UPDATE job SET status = 'cancelled' WHERE id = {rows.injector_job}")
    driver.hawser("sandbox", "link", SHIP, "up")
    driver.hawser("wait")
    waiting = _waiting_conflicts(driver)
    statuses = [driver.value(site, f"SELECT status FROM job WHERE id = {rows.injector_job}") for site in (SHIP, SHORE)]
    driver.check(
        f"only job {rows.injector_job} waits for a person, and neither end's status has been overwritten.",
        ([(rule, key) for _, rule, key in waiting], statuses),
        ([("job", str(rows.injector_job))], ["done", "cancelled"]),
    )
    ((conflict, _, _),) = waiting
    driver.hawser("conflicts", "show", str(conflict))
    driver.print_heading("To keep the crew's value:")
    click.echo(f'  {driver.command} conflicts resolve {conflict} --take ship --reason "The job was done"')


def _leave_exercise(driver: DemoDriver) -> None:
    """Inserts a reading that the shore rejects, and asks the user to find out why in the console."""
    driver.print_heading("8. You are on duty. That conflict waits, and a row is missing. Find out why in the console.")
    insert = f"INSERT INTO engine_reading (ship_id, taken_at, rpm) VALUES ({ship_id(SHIP)}, NOW(), 9999.9)"
    reading = driver.write(SHIP, insert, shown=False)
    driver.json("wait", "--node", SHIP)
    query = f"SELECT COUNT(*) FROM engine_reading WHERE id = {reading}"
    counts = [driver.value(site, query) for site in (SHIP, SHORE)]
    driver.check(f"engine_reading {reading} is on {SHIP}, and not on the shore.", counts, [1, 0])
    click.echo(f"  {driver.json('console')['url']}")
    click.echo(f"  It signs you in once; `{driver.command} console` gives another.")
    click.echo("  Your browser will warn of the certificate, which is the sandbox's own.")


def _print_next_steps(driver: DemoDriver, rows: _FirstRows) -> None:
    driver.print_heading("The sandbox is still running. Where to look next:")
    for command, purpose in (
        ("status", "see each ship and its backlog"),
        (f"sandbox sql {SHIP}", "write on the ship"),
        ("sandbox sql shore", "watch it arrive"),
        (f"where job {rows.filter_job}", "follow one row"),
        ("rules show job", "see a rule"),
        ("rules draft fleet --ship-table ship", "draft rules from these tables"),
        ("usage", "see what the links have cost"),
        ("sandbox down", "stop it all; --wipe also deletes the data"),
    ):
        click.echo(f"  {driver.command} {command:<36} # {purpose}")
    click.echo(f"  Workflows: {driver.layout.description()['temporal_ui_url']}")
    click.echo(f"  Addresses and accounts: {driver.layout.description_file}")


def _insert_readings(driver: DemoDriver, count: int) -> None:
    """Inserts readings as noisy as real ones. Repeated values would compress so well that no backlog would form."""
    click.echo(f"{SHIP:>6}> INSERT INTO engine_reading ... -- {count:,} rows")
    for oldest in range(count, 0, -_OFFLINE_READINGS):
        values = ", ".join(
            f"({ship_id(SHIP)}, NOW() - INTERVAL {age} MINUTE, "
            f"{gauss(92, 3):.1f}, {gauss(2400, 150):.3f}, {gauss(1500, 90):.3f})"
            for age in range(oldest, max(oldest - _OFFLINE_READINGS, 0), -1)
        )
        driver.sql(SHIP, f"INSERT INTO engine_reading (ship_id, taken_at, rpm, fuel_kg_h, torque_knm) VALUES {values}")


def _backlog(driver: DemoDriver) -> int:
    """Returns the number of changes that wait on board, as the ship client reports it."""
    return int(
        run_json(driver.layout, [*HAWSER_SHIP, "status", "--config", driver.layout.config(SHIP)])["pending_events"]
    )


def _waiting_conflicts(driver: DemoDriver) -> list[tuple[int, str, str]]:
    """Returns the id, the rule and the key of each conflict in the demo's tables that waits for a person."""
    listed = driver.json("conflicts", "list", "--state", "AWAITING_MANUAL")
    return [(conflict["id"], conflict["rule"], conflict["key"]) for conflict in listed if conflict["rule"] in SCOPES]


def _applied_readings(driver: DemoDriver) -> int:
    """Returns how many of the ship's changes to its readings the shore has recorded as applied."""
    flows = driver.json("status", "--node", SHIP)["flows"]
    return sum(flow["applied"] for flow in flows if flow["rule"] == "engine_reading")


def _check_applied_once(driver: DemoDriver, written: int, applied_before: int, readings_before: int) -> None:
    applied, arrived = _applied_readings(driver) - applied_before, count_readings(driver, SHORE, SHIP) - readings_before
    driver.check(
        f"each reading took effect once: {written:,} written, {applied:,} applied, {arrived:,} new rows on the shore.",
        (applied, arrived),
        (written, written),
    )


def _check_on_both_ends(driver: DemoDriver, claim: str, query: str, row: tuple[object, ...]) -> None:
    driver.check(claim, {site: driver.sql(site, query) for site in (SHIP, SHORE)}, {SHIP: [row], SHORE: [row]})


def _await(driver: DemoDriver, failure: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise HawserError(f"{failure} To see why: {driver.command} status")
        time.sleep(0.1)
