"""`hawser demo`: a ship writes, loses its link, writes more, catches up, and gets into conflicts with the shore."""

import os
import subprocess
import time
from collections.abc import Sequence
from random import gauss
from typing import Any

import click

from hawser.core.base.errors import HawserError
from hawser.sandbox.install import connect_mysql, run_json
from hawser.sandbox.layout import SHORE
from hawser.sandbox.process import child_environment
from hawser.sandbox.sandbox import Sandbox
from hawser.sandbox.servers import HAWSER, HAWSER_SHIP

_SHIP = "ship-1"
_OFFLINE_READINGS = 2000
_SLOW_READINGS = 12_000
_TABLES = """
CREATE TABLE IF NOT EXISTS work_order (
  id INT NOT NULL, vessel VARCHAR(63) NOT NULL, title VARCHAR(200) NOT NULL,
  status ENUM('open', 'done') NOT NULL DEFAULT 'open', PRIMARY KEY (vessel, id));
CREATE TABLE IF NOT EXISTS port_call (id INT PRIMARY KEY, port VARCHAR(60) NOT NULL, berth VARCHAR(20) NOT NULL);
CREATE TABLE IF NOT EXISTS reading (
  id INT NOT NULL {counter}, {vessel} taken_at DATETIME NOT NULL, rpm DECIMAL(5, 1) NOT NULL,
  fuel_kg_h DECIMAL(8, 3), torque_knm DECIMAL(8, 3), PRIMARY KEY ({key}) {check})
"""
_RULES = """\
rules:
  - name: work-orders
    table: fleet.work_order
    direction: both
    priority: high
    columns: [id, vessel, title, status]
    filter: {vessel: $node.id}
    conflict: manual
    initial_load: none
  - name: port-calls
    table: fleet.port_call
    direction: both
    priority: normal
    columns: [id, port, berth]
    conflict: shore_wins
    initial_load: none
  - name: engine-readings
    table: fleet.reading
    direction: up
    priority: low
    columns: [id, {shore: vessel, value: $node.id}, taken_at, rpm, fuel_kg_h, torque_knm]
    business_time: taken_at
"""
_ORDER_TITLES = ("Replace the fuel filter", "更换主机滑油滤器", "Inspect the port lifeboat")


class _Demo:
    """The demo's script. Each step prints what it is about to do, and does it with SQL and the `hawser` command."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._layout = sandbox.layout
        self._command = os.environ.get("HAWSER_COMMAND", "hawser")

    def _print_step(self, text: str) -> None:
        click.secho(f"\n{text}", bold=True)

    def _hawser(self, *arguments: str) -> None:
        """Prints a `hawser` command as a user would type it, and runs it."""
        click.secho(f"$ {self._command} {' '.join(arguments)}", dim=True)
        if subprocess.call([*HAWSER, *arguments], env=child_environment({"HAWSER_SANDBOX": str(self._layout.folder)})):
            raise HawserError("The demo stops here, because that command failed.")

    def _sql(self, site: str, sql: str, many: Sequence[Sequence[object]] = ()) -> list[tuple[Any, ...]]:
        with connect_mysql(self._layout, site) as connection, connection.cursor() as cursor:
            if many:
                cursor.executemany(sql, many)
            else:
                cursor.execute(sql)
            return list(cursor.fetchall())

    def _rows(self, site: str) -> tuple[list[tuple[Any, ...]], list[tuple[Any, ...]]]:
        """Returns the ship's work orders and its engine readings, as a site has them."""
        of_ship = f"WHERE vessel = '{_SHIP}'"
        orders = self._sql(site, f"SELECT id, status, title FROM work_order {of_ship} ORDER BY id")
        condition = of_ship if site == SHORE else ""
        readings = self._sql(site, f"SELECT id, taken_at, rpm FROM reading {condition} ORDER BY id")
        return orders, readings

    def _print_rows(self, site: str) -> None:
        orders, readings = self._rows(site)
        click.echo(f"On {'the shore' if site == SHORE else site}: {len(readings):,} engine readings, and work orders")
        for number, status, title in orders:
            click.echo(f"  {number}  {status}  {title}")

    def _insert_readings(self, count: int) -> None:
        """Inserts readings as noisy as real ones. Repeated values would compress so well that no backlog would form."""
        rows = ", ".join(
            f"(NOW() - INTERVAL {age} MINUTE, {gauss(92, 3):.1f}, {gauss(2400, 150):.3f}, {gauss(1500, 90):.3f})"
            for age in range(count, 0, -1)
        )
        self._sql(_SHIP, f"INSERT INTO reading (taken_at, rpm, fuel_kg_h, torque_knm) VALUES {rows}")

    def _await_backlog(self, at_least: int) -> int:
        """Waits up to a minute for the ship's backlog to have that many changes, and returns how many it has."""
        command = [*HAWSER_SHIP, "status", "--config", str(self._layout.config(_SHIP))]
        deadline = time.monotonic() + 60
        while (pending := run_json(self._layout, command)["pending_events"]) < at_least and time.monotonic() < deadline:
            time.sleep(0.2)
        return int(pending)

    def run(self) -> None:
        self._sandbox.up()
        self._publish_rules()
        self._clear_last_run()
        self._show_sync()
        self._show_outage()
        self._show_priorities()
        self._show_conflicts()
        self._leave_exercise()
        self._print_next_steps()

    def _publish_rules(self) -> None:
        self._print_step(
            "1. Over a satellite link, engine readings go up, and work orders and port calls go both ways."
        )
        check = ", CONSTRAINT plausible_rpm CHECK (rpm < 200)"
        self._sql(
            SHORE, _TABLES.format(counter="", vessel="vessel VARCHAR(63) NOT NULL,", key="vessel, id", check=check)
        )
        for ship in self._layout.ships:
            self._sql(ship, _TABLES.format(counter="AUTO_INCREMENT", vessel="", key="id", check=""))
        rules = self._layout.folder / "demo-rules.yaml"
        rules.write_text(_RULES, "utf-8")
        self._hawser("sandbox", "link", _SHIP, "up", "--rate", "128KiB/s", "--rtt", "600ms")
        self._hawser("rules", "apply", str(rules), "--publish", "--wait")

    def _show_sync(self) -> None:
        self._print_step("2. The crew and the office write, and the rows cross.")
        self._sql(SHORE, "INSERT INTO port_call VALUES (1, 'Singapore', 'not assigned')")
        orders = [(number, _SHIP, title) for number, title in enumerate(_ORDER_TITLES, 1)]
        self._sql(_SHIP, "INSERT INTO work_order (id, vessel, title) VALUES (%s, %s, %s)", orders)
        self._insert_readings(10)
        self._hawser("wait", "--node", _SHIP)
        self._print_rows(SHORE)

    def _show_outage(self) -> None:
        self._print_step("3. The link is cut, and the crew writes on.")
        self._hawser("sandbox", "link", _SHIP, "down")
        self._sql(_SHIP, "UPDATE work_order SET status = 'done' WHERE id = 1")
        self._sql(_SHIP, "DELETE FROM work_order WHERE id = 3")
        self._sql(_SHIP, f"INSERT INTO work_order VALUES (4, '{_SHIP}', 'Order a spare injector', 'open')")
        self._insert_readings(_OFFLINE_READINGS)
        self._print_rows(_SHIP)
        self._print_rows(SHORE)
        click.echo(f"The ship client holds {self._await_backlog(_OFFLINE_READINGS + 3):,} changes on disk.")

        self._print_step("4. The link returns, and every change takes effect once.")
        self._hawser("sandbox", "link", _SHIP, "up")
        self._hawser("wait", "--node", _SHIP)
        self._print_rows(SHORE)
        if self._rows(_SHIP) != self._rows(SHORE):
            raise HawserError(f"The ends differ. To see why: {self._command} events list --result REJECTED")
        click.secho("Both ends are equal.", fg="green")
        self._hawser("status")

    def _show_priorities(self) -> None:
        self._print_step("5. The ship may send only 4 KiB/s. An urgent work order overtakes a backlog of readings.")
        self._hawser("nodes", "set", _SHIP, "--up-limit", "4KiB/s", "--wait")
        for _ in range(_SLOW_READINGS // _OFFLINE_READINGS):
            self._insert_readings(_OFFLINE_READINGS)
        self._await_backlog(_SLOW_READINGS // 2)
        started = time.monotonic()
        self._sql(_SHIP, f"INSERT INTO work_order VALUES (5, '{_SHIP}', 'Steering gear is leaking', 'open')")
        while not self._sql(SHORE, f"SELECT 1 FROM work_order WHERE vessel = '{_SHIP}' AND id = 5"):
            if time.monotonic() - started > 120:
                raise HawserError(f"The work order has not arrived. To see why: {self._command} status")
            time.sleep(0.1)
        seconds = time.monotonic() - started
        behind = len(self._rows(_SHIP)[1]) - len(self._rows(SHORE)[1])
        click.secho(f"The order is on the shore after {seconds:.1f} s, ahead of {behind:,} older readings.", fg="green")
        self._hawser("nodes", "rollback", _SHIP)
        self._hawser("wait", "--node", _SHIP)

    def _open_conflicts(self) -> list[int]:
        command = [*HAWSER, "conflicts", "list", "--rule", "work-orders", "--node", _SHIP, "--state", "AWAITING_MANUAL"]
        return [conflict["id"] for conflict in run_json(self._layout, command)]

    def _clear_last_run(self) -> None:
        """Resolves the conflicts and deletes the rows that an earlier run of the demo may have left."""
        for conflict in self._open_conflicts():
            self._hawser("conflicts", "resolve", str(conflict), "--take", "shore", "--reason", "Restart.")
        self._sql(_SHIP, "DELETE FROM reading WHERE rpm >= 200")
        run_json(self._layout, [*HAWSER, "wait", "--node", _SHIP])
        self._sql(
            SHORE, f"DELETE FROM work_order WHERE vessel = '{_SHIP}' AND id <= 5; DELETE FROM port_call WHERE id = 1"
        )
        run_json(self._layout, [*HAWSER, "wait", "--node", _SHIP])

    def _show_conflicts(self) -> None:
        self._print_step("6. The link is cut again, and the crew and the office edit the same two rows.")
        self._hawser("sandbox", "link", _SHIP, "down")
        for site, sql in (
            (_SHIP, "UPDATE port_call SET berth = 'anchorage' WHERE id = 1"),
            (SHORE, "UPDATE port_call SET berth = 'P12' WHERE id = 1"),
            (_SHIP, f"UPDATE work_order SET status = 'done' WHERE vessel = '{_SHIP}' AND id = 4"),
            (SHORE, f"UPDATE work_order SET title = 'Order two injectors' WHERE vessel = '{_SHIP}' AND id = 4"),
        ):
            click.echo(f"{site:>6}: {sql}")
            self._sql(site, sql)

        self._print_step("7. The link returns. One rule says shore_wins, and the other leaves its conflict to you.")
        self._hawser("sandbox", "link", _SHIP, "up")
        self._hawser("wait", "--node", _SHIP)
        self._hawser("conflicts", "list", "--limit", "2")
        for site in (_SHIP, SHORE):
            click.echo(f"{site:>6}: the berth is {self._sql(site, 'SELECT berth FROM port_call WHERE id = 1')[0][0]}.")
        (conflict,) = self._open_conflicts()
        self._hawser("conflicts", "show", str(conflict))
        self._print_step("To keep both edits:")
        choice = '--take shore --column status=ship --reason "Both edits stand"'
        click.echo(f"  {self._command} conflicts resolve {conflict} {choice}")

    def _leave_exercise(self) -> None:
        """Inserts a reading that the shore rejects, and asks the user to find out why in the console."""
        self._sql(_SHIP, "INSERT INTO reading (taken_at, rpm) VALUES (NOW(), 9999.9)")
        ((reading,),) = self._sql(_SHIP, "SELECT MAX(id) FROM reading")
        run_json(self._layout, [*HAWSER, "wait", "--node", _SHIP])
        self._print_step(
            f"8. You are on duty. That conflict waits, and engine reading {reading} has not arrived. Find out why:"
        )
        click.echo(f"  {run_json(self._layout, [*HAWSER, 'console'])['url']}")
        click.echo(f"  It signs you in once; `{self._command} console` gives another.")
        click.echo("  Your browser will warn of the certificate, which is the sandbox's own.")

    def _print_next_steps(self) -> None:
        self._print_step("The sandbox is still running. Where to look next:")
        for command, purpose in (
            (f"sandbox sql {_SHIP}", "write on the ship"),
            ("sandbox sql shore", "watch it arrive"),
            ("where work-orders ship-1,1", "follow one row"),
            ("rules show work-orders", "see a rule"),
            ("usage", "see what the link has cost"),
            ("sandbox down", "stop it all; --wipe also deletes the data"),
        ):
            click.echo(f"  {self._command} {command:<46} # {purpose}")
        click.echo(f"  Workflows: {self._layout.description()['temporal_ui_url']}")
        click.echo(f"  Addresses and accounts: {self._layout.description_file}")


def run_demo(sandbox: Sandbox) -> None:
    _Demo(sandbox).run()
