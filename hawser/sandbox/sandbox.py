"""Starts and stops the sandbox's processes in the right order, and controls them one by one."""

import shutil
import signal
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from hawser.core.base.errors import HawserError, InvalidInputError, suggest
from hawser.sandbox import install
from hawser.sandbox.class_archive import ClassArchive
from hawser.sandbox.layout import DATABASE, PORTS, SHORE, Layout
from hawser.sandbox.link import LinkState, control_link
from hawser.sandbox.process import Process
from hawser.sandbox.servers import HAWSER_SHIP, ServerRecipe
from hawser.sandbox.toolchain import Toolchain, fetch_mysql, fetch_toolchain, print_progress

_KINDS_ON_EVERY_SITE = ("mysql", "kafka", "capture")
_ROLES = ("gateway", "api", "worker")
_STORES = ("mysql", "kafka", "postgres", "temporal")
_ONLINE_SECONDS = 120


def _run_in_parallel(steps: Iterable[Callable[[], object]]) -> None:
    with ThreadPoolExecutor(32) as pool:
        for future in [pool.submit(step) for step in steps]:
            future.result()


class Sandbox:
    """A shore and its ships on this machine, with all their files in one folder.

    A process is named SITE/KIND, such as `ship-1/kafka`. The processes outlive this object, and any later `Sandbox` on
    the same folder finds them again.
    """

    def __init__(self, folder: Path, ports: range = PORTS) -> None:
        self.layout = Layout(folder, ports)

    @cached_property
    def tools(self) -> Toolchain:
        return fetch_toolchain()

    def _process_names(self) -> list[str]:
        further_kinds = {SHORE: ("postgres", "temporal", *_ROLES)}
        return [
            f"{site}/{kind}"
            for site in self.layout.sites
            for kind in (*_KINDS_ON_EVERY_SITE, *further_kinds.get(site, ["client"]))
        ]

    def _check_name(self, name: str, choices: list[str]) -> str:
        """Returns `name` if it is one of `choices`, and otherwise raises with a suggestion."""
        self.layout.require_sandbox()
        if name not in choices:
            advice = suggest(name, choices, f"It has {', '.join(choices)}.")
            raise InvalidInputError(f'The sandbox has no "{name}". {advice}')
        return name

    def process(self, name: str) -> Process:
        return Process(self.layout.folder, name)

    def pids(self) -> dict[str, int | None]:
        """Returns each process's id by its name. A process that is not running has None."""
        running = {name: self.process(name).find() for name in self._process_names()}
        return {name: process.pid if process else None for name, process in running.items()}

    def kill(self, name: str) -> None:
        self.process(self._check_name(name, self._process_names())).stop(signal.SIGKILL)

    def start(self, name: str) -> None:
        """Starts a process unless it is running, and returns once it serves."""
        self._start(self._check_name(name, self._process_names()))

    def _start(self, name: str, announce: bool = False) -> None:
        process = self.process(name)
        if not process.find():
            process.start(ServerRecipe(self.layout, self.tools, process).prepare_launch())
            if announce:
                print_progress(f"  {name} is up")

    def link(self, ship: str, **changes: float | None) -> LinkState:
        """Changes the given fields of a ship's `LinkState`, and returns the new state.

        `stall=True` makes the open connections fall silent.
        """
        name = f"{self._check_name(ship, self.layout.ships)}/link"
        if not self.process(name).find():
            raise HawserError("The sandbox is not running. Run: hawser sandbox up")
        return control_link(self.layout.port(f"{name}/control"), changes)

    def mysql_prompt(self, site: str) -> tuple[list[str], str]:
        """Returns the command that opens a MySQL prompt on a site, and the password for it."""
        port = self.layout.port(f"{self._check_name(site, self.layout.sites)}/mysql")
        options = f"--no-defaults --host=127.0.0.1 --port={port} --user=app --default-character-set=utf8mb4"
        command = [
            str(fetch_mysql(self.layout.mysql_series(site)) / "mysql"),
            *options.split(),
            f"--prompt={site}> ",
            f"--database={DATABASE}",
        ]
        return command, self.layout.secret(f"{site}/app")

    def up(
        self, ships: int | None = None, mysql_options: Sequence[str] = (), mysql_series: Mapping[str, str] = {}
    ) -> None:
        """Creates or resumes the sandbox, and returns once each ship whose link is up is online."""
        layout = self.layout
        layout.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(layout.folder / "lock"):
            layout.reload()
            layout.ensure_ships(ships or 1, mysql_options, mysql_series)
            # Fetch the toolchain now, before several threads need it.
            _ = self.tools
            print_progress(f"Starting the sandbox in {layout.folder} ...")
            install.make_certificates(layout)
            started_at = datetime.now(UTC)
            restarted = [ship for ship in layout.ships if not self.process(f"{ship}/client").find()]
            start_shore_stores = partial(self._start_all, SHORE, ["postgres", "temporal"])
            _run_in_parallel([start_shore_stores, *(partial(self._start_stores, site) for site in layout.sites)])
            _run_in_parallel(
                [self._start_roles, *(partial(self._start_all, site, ["capture"]) for site in layout.sites)]
            )
            _run_in_parallel([self._archive_classes, *(partial(self._start_ship, ship) for ship in layout.ships)])
            self._await_ships(started_at, restarted)
            _run_in_parallel(partial(install.run_doctor, layout, site) for site in layout.sites)

    def _start_all(self, site: str, kinds: Iterable[str]) -> None:
        _run_in_parallel(partial(self._start, f"{site}/{kind}", announce=True) for kind in kinds)

    def _start_stores(self, site: str) -> None:
        self._start_all(site, ["mysql", "kafka"])
        install.create_mysql_accounts(self.layout, site)

    def _start_roles(self) -> None:
        # Only a role that is about to start can be newer than the shore's schema.
        if not all(self.process(f"{SHORE}/{role}").find() for role in _ROLES):
            install.initialise_shore(self.layout)
        self.layout.write_description()
        self._start_all(SHORE, _ROLES)
        install.add_ships(self.layout)

    def _archive_classes(self) -> None:
        for kind in ("kafka", "capture"):
            ClassArchive(self.tools, kind, self.process(f"{SHORE}/{kind}").folder).make()

    def _start_ship(self, ship: str) -> None:
        self._start(f"{ship}/link")
        install.enrol(self.layout, ship)
        self._start_all(ship, ["client"])

    def _await_ships(self, started_at: datetime, restarted: list[str]) -> None:
        """Waits until each ship whose link is up is ready, and raises with a ship's reason if that takes too long."""
        waiting = {ship for ship in self.layout.ships if self.link(ship).up}
        deadline = time.monotonic() + _ONLINE_SECONDS
        while waiting:
            time.sleep(0.1)
            waiting -= {
                node["id"] for node in install.list_nodes(self.layout) if _is_ready(node, started_at, restarted)
            }
            if waiting and time.monotonic() > deadline:
                ship = min(waiting)
                status = install.run_json(self.layout, [*HAWSER_SHIP, "status", "--config", self.layout.config(ship)])
                why = status["link_error"] or status["capture"]["reason"] or ""
                raise HawserError(f"{ship} did not come online. {why}\nSee {self.process(f'{ship}/client').log}")

    def down(self, wipe: bool = False) -> None:
        """Stops every process, the stores last. With `wipe`, it also deletes the sandbox's files."""
        layout = self.layout
        if not layout.sites:
            return
        with FileLock(layout.folder / "lock"):
            names = [*self._process_names(), *(f"{ship}/link" for ship in layout.ships)]
            stores = [name for name in names if name.endswith(_STORES)]
            others = [name for name in names if name not in stores]
            for group in (others, stores):
                _run_in_parallel(partial(self.process(name).stop, _stop_signal(name, wipe)) for name in group)
            if wipe:
                # Delete only the sandbox's own files, because the folder may also hold the user's.
                for name in (*layout.sites, "tls"):
                    shutil.rmtree(layout.folder / name, ignore_errors=True)
                for file in (layout.description_file, layout.demo_rules_file, layout.file):
                    file.unlink(missing_ok=True)
                layout.reload()


def _is_ready(node: Mapping[str, Any], started_at: datetime, restarted: Sequence[str]) -> bool:
    """Returns whether a ship is online and capturing. A restarted ship must have called since `started_at`."""
    if not node["online"] or (node["id"] in restarted and datetime.fromisoformat(node["last_seen"]) <= started_at):
        return False
    return bool(node["capture"]["state"] != "starting" and node["capture"]["baseline"] == "established")


def _stop_signal(name: str, wipe: bool) -> signal.Signals:
    if name.endswith("postgres"):
        # PostgreSQL frees its shared memory only in an orderly stop.
        return signal.SIGINT
    return signal.SIGKILL if wipe else signal.SIGTERM
