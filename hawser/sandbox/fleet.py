"""The sandbox as a whole: what runs, and in which order it starts and stops."""

import shutil
import signal
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path

from filelock import FileLock

from hawser.core.base.errors import HawserError, InvalidInputError, suggest
from hawser.sandbox import install
from hawser.sandbox.class_archive import ClassArchive
from hawser.sandbox.layout import DATABASE, PORTS, SHORE, Layout
from hawser.sandbox.link import LinkState, control
from hawser.sandbox.process import Process
from hawser.sandbox.servers import HAWSER_SHIP, Server
from hawser.sandbox.toolchain import Toolchain, fetch_mysql, fetch_toolchain, progress

_EVERY_SITE = ("mysql", "kafka", "capture")
_ROLES = ("gateway", "api", "worker")
_STORES = ("mysql", "kafka", "postgres", "temporal")
_ONLINE_SECONDS = 120


def _together(steps: Iterable[Callable[[], object]]) -> None:
    with ThreadPoolExecutor(32) as pool:
        for future in [pool.submit(step) for step in steps]:
            future.result()


class Sandbox:
    def __init__(self, folder: Path, ports: range = PORTS) -> None:
        self.layout = Layout(folder, ports)

    @cached_property
    def tools(self) -> Toolchain:
        return fetch_toolchain()

    def _names(self) -> list[str]:
        own = {SHORE: ("postgres", "temporal", *_ROLES)}
        return [f"{site}/{kind}" for site in self.layout.sites for kind in (*_EVERY_SITE, *own.get(site, ["client"]))]

    def _choose(self, name: str, choices: list[str]) -> str:
        self.layout.require()
        if name not in choices:
            advice = suggest(name, choices, f"It has {', '.join(choices)}.")
            raise InvalidInputError(f'The sandbox has no "{name}". {advice}')
        return name

    def process(self, name: str) -> Process:
        return Process(self.layout.folder, name)

    def pids(self) -> dict[str, int | None]:
        return {name: found.pid if (found := self.process(name).find()) else None for name in self._names()}

    def kill(self, name: str) -> None:
        self.process(self._choose(name, self._names())).stop(signal.SIGKILL)

    def start(self, name: str) -> None:
        self._start(self._choose(name, self._names()))

    def _start(self, name: str, announce: bool = False) -> None:
        process = self.process(name)
        if not process.find():
            process.start(Server(self.layout, self.tools, process).launch())
            if announce:
                progress(f"  {name} is up")

    def link(self, ship: str, **changes: float | None) -> LinkState:
        name = f"{self._choose(ship, self.layout.ships)}/link"
        if not self.process(name).find():
            raise HawserError("The sandbox is not running. Run: hawser sandbox up")
        return control(self.layout.port(f"{name}/control"), changes)

    def mysql_prompt(self, site: str) -> tuple[list[str], str]:
        """The command, and the password for it."""
        port = self.layout.port(f"{self._choose(site, self.layout.sites)}/mysql")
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
        layout = self.layout
        layout.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(layout.folder / "lock"):
            layout.reload()
            layout.grow(ships or 1, mysql_options, mysql_series)
            _ = self.tools
            progress(f"Starting the sandbox in {layout.folder} ...")
            install.make_certificates(layout)
            began = datetime.now(UTC)
            resting = [ship for ship in layout.ships if not self.process(f"{ship}/client").find()]
            platform = partial(self._start_all, SHORE, ["postgres", "temporal"])
            _together([platform, *(partial(self._start_stores, site) for site in layout.sites)])
            _together([self._start_roles, *(partial(self._start_all, site, ["capture"]) for site in layout.sites)])
            _together([self._archive_classes, *(partial(self._start_ship, ship) for ship in layout.ships)])
            self._await_ships(began, resting)
            _together(partial(install.examine, layout, site) for site in layout.sites)

    def _start_all(self, site: str, kinds: Iterable[str]) -> None:
        _together(partial(self._start, f"{site}/{kind}", announce=True) for kind in kinds)

    def _start_stores(self, site: str) -> None:
        self._start_all(site, ["mysql", "kafka"])
        install.grant(self.layout, site)

    def _start_roles(self) -> None:
        # Only a role that is about to start can be newer than the shore's schema.
        if not all(self.process(f"{SHORE}/{role}").find() for role in _ROLES):
            install.initialise_shore(self.layout)
        self.layout.publish()
        self._start_all(SHORE, _ROLES)

    def _archive_classes(self) -> None:
        for kind in ("kafka", "capture"):
            ClassArchive(self.tools, kind, self.process(f"{SHORE}/{kind}").folder).make()

    def _start_ship(self, ship: str) -> None:
        self._start(f"{ship}/link")
        install.enrol(self.layout, ship)
        self._start_all(ship, ["client"])

    def _await_ships(self, began: datetime, restarted: list[str]) -> None:
        """A ship that has just started must be heard from anew."""
        waiting = {ship for ship in self.layout.ships if self.link(ship).up}
        deadline = time.monotonic() + _ONLINE_SECONDS
        while waiting:
            time.sleep(0.1)
            for node in install.nodes(self.layout):
                fresh = node["online"] and (
                    node["id"] not in restarted or datetime.fromisoformat(node["last_seen"]) > began
                )
                if fresh and node["capture"]["state"] != "starting" and node["capture"]["baseline"] == "established":
                    waiting.discard(node["id"])
            if waiting and time.monotonic() > deadline:
                ship = min(waiting)
                status = install.run_json(self.layout, [*HAWSER_SHIP, "status", "--config", self.layout.config(ship)])
                why = status["link_error"] or status["capture"]["reason"] or ""
                raise HawserError(f"{ship} did not come online. {why}\nSee {self.process(f'{ship}/client').log}")

    def down(self, wipe: bool = False) -> None:
        layout = self.layout
        if not layout.sites:
            return
        with FileLock(layout.folder / "lock"):
            names = [*self._names(), *(f"{ship}/link" for ship in layout.ships)]
            for stores in (False, True):
                turn = [name for name in names if name.endswith(_STORES) == stores]
                _together(partial(self.process(name).stop, _stop_signal(name, wipe)) for name in turn)
            if wipe:
                # Only what is ours: the folder may have been the user's.
                for name in (*layout.sites, "tls"):
                    shutil.rmtree(layout.folder / name, ignore_errors=True)
                for file in (layout.published, layout.folder / "demo-rules.yaml", layout.file):
                    file.unlink(missing_ok=True)
                layout.reload()


def _stop_signal(name: str, wipe: bool) -> signal.Signals:
    if name.endswith("postgres"):
        # It frees its shared memory only when it is asked to stop.
        return signal.SIGINT
    return signal.SIGKILL if wipe else signal.SIGTERM
