"""Hawser's own ship client, gateway and worker, joined to the simulated servers."""

import asyncio
import itertools
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from random import Random
from types import SimpleNamespace
from unittest.mock import patch
from uuid import UUID

from pydantic import SecretStr

from activities.sync.apply import ApplyActivity
from activities.sync.emit import ShoreCapture
from activities.worker.dispatch import Dispatcher
from activities.worker.worker import lifecycle_steps
from api.gateway.app import gateway_app
from api.gateway.listeners import Listeners
from hawser.clock import Clock
from hawser.core.base.errors import HawserError
from hawser.core.capture.recipients import RecipientGroup
from hawser.settings import ShipSettings, ShoreSettings
from hawser.site.mysql.connection import MySQLPool
from hawser.store.db.database import Channel
from hawser.store.nodes import identity
from ship_agent.client import ShipClient
from ship_agent.link import http
from ship_agent.storage.records import Credentials
from tests.chaos.history import SHORE
from tests.chaos.simulation.capture import Capture
from tests.chaos.simulation.link import Link
from tests.chaos.simulation.mysql import Server
from tests.chaos.simulation.stores import DiskError, ShipDisk, ShoreDatabase
from tests.chaos.simulation.temporal import Temporal
from tests.chaos.simulation.world import current_process
from workflows import signatures

_BACKOFF_SECONDS = 3


class _Clock(Clock):
    def __init__(self, server):
        self._server = server

    def now(self):
        return super().now() + timedelta(seconds=self._server.clock_ahead_seconds)


class Fleet:
    def __init__(self, world, postgres, ships, schemas, on_write):
        """`on_write` gets the site, the process, and each committed operation on a business table."""
        self._world, self._ships, self._on_write, sites = world, ships, on_write, (SHORE, *ships)
        self.servers = {site: Server(world, site, schemas, partial(self._log, site)) for site in sites}
        self.captures = {site: Capture(world) for site in sites}
        self.disks = {ship: ShipDisk() for ship in ships}
        self.links = {ship: Link(world, ship, lambda: self._gateway) for ship in ships}
        self.database, self.temporal, self._gateway = ShoreDatabase(world, postgres), Temporal(world), None

    def _log(self, site, connection, at, operations):
        self.captures[site].log(at, operations)
        for operation in operations:
            if operation.table.name.startswith("fleet."):
                self._on_write(site, connection.process, operation)

    def joined(self):
        """Leads Hawser's calls to the simulation, and takes chance and memory addresses out of its order of work."""
        random, arrivals = self._world.random, itertools.count(1)

        def ask_capture(connect, method, path, body=None):
            return self.captures[connect._url].call(method, path, body)

        def by_arrival(self):
            return self.__dict__.get("_arrival") or self.__dict__.setdefault("_arrival", next(arrivals))

        replacements = {
            "hawser.site.mysql.connection.MySQL.connect": lambda site: self.servers[site].connect(),
            "hawser.site.capture.kafka.open_queue": lambda site: self.captures[site].open_queue(),
            "hawser.site.capture.kafka.trim": lambda site, offset: self.captures[site].trim(offset),
            "hawser.site.capture.connect.ConnectClient._call": ask_capture,
            "hawser.clock.time": SimpleNamespace(monotonic=self._world.now),
            "hawser.site.mysql.shapes.time": SimpleNamespace(monotonic=self._world.now),
            "hawser.site.capture.scanner.time": SimpleNamespace(monotonic=self._world.now),
            "hawser.site.capture.scanner.uuid4": lambda: UUID(bytes=random.randbytes(16)),
            "ship_agent.link.gauges._free_bytes": lambda folders: 1 << 40,
            "activities.worker.dispatch.SHARDS": 1,
            # The fleets are so small that no conflict would otherwise be decided in a set.
            "hawser.store.conflicts.conflicts._OWN_WORKFLOWS": random.choice([1, 2, 20]),
            "activities.lifecycles.conflict_set.SET_SIZE": random.choice([2, 100]),
            # The tables are so small that one delete would often be left to a person.
            "hawser.store.repairs.repair_selection.are_too_many_deletes": lambda deletes, rows: False,
            "hawser.site.capture.gaps.uuid4": lambda: UUID(bytes=random.randbytes(16)),
            "hawser.retry.Random": lambda: Random(random.random()),
            "secrets.token_bytes": random.randbytes,
        }
        for module in ("steps", "waiting", "timeline", "conflict_set", "pump"):
            replacements[f"workflows.{module}.workflow"] = self.temporal
        for module in ("activities.sync.apply", "activities.sync.emit"):
            replacements[f"{module}.activity"] = self.temporal
        for module in ("hawser.site.capture.routes", "ship_agent.link.http", "hawser.site.capture.watermarks"):
            replacements[f"{module}.uuid4"] = lambda: UUID(bytes=random.randbytes(16))
        stack = ExitStack()
        for name, replacement in replacements.items():
            stack.enter_context(patch(name, replacement))
        for kind in (asyncio.Event, RecipientGroup):
            stack.enter_context(patch.object(kind, "__hash__", by_arrival))
        return stack

    async def run(self):
        programs = {"gateway": self._run_gateway, "worker-1": self._run_worker}
        programs["worker-2"] = partial(self._run_worker, dispatches=False)
        for number, ship in enumerate(self._ships, 1):
            async with self.database.transaction() as session:
                code, _ = await identity.add_node(session, ship, {"vessel": str(number)}, "admin")
            programs[ship] = partial(self._run_ship, ship, code)
        await asyncio.gather(
            *(capture.run() for capture in self.captures.values()),
            *(self._world.keep_running(name, main) for name, main in programs.items()),
        )

    async def _run_gateway(self):
        # With the lower figure, even two ships are told to rest.
        listeners = Listeners(batches_per_second=self._world.random.choice([1, 150, 150]))
        self._gateway = current_process.get(), gateway_app(self.database, listeners)
        await self.database.listen(Channel.POLLS, listeners.wake)
        await self.database.listen(Channel.RESULTS, listeners.wake_for_results)
        await asyncio.Future()

    async def _run_worker(self, dispatches=True):
        database, pool = self.database, MySQLPool(SHORE)
        settings = ShoreSettings.model_construct(kafka=SHORE, capture_url=SHORE, backoff_max_seconds=_BACKOFF_SECONDS)
        applying, emitting = ApplyActivity(database, pool, _BACKOFF_SECONDS), ShoreCapture(database, pool, settings)
        pumped = {signatures.APPLY: applying.apply, signatures.EMIT: emitting.emit}
        self.temporal.workers[current_process.get()] = pumped | lifecycle_steps(settings, database, pool)
        await database.listen(Channel.INBOX, applying.wake)
        await database.listen(Channel.RULES, emitting.wake)
        await database.listen(Channel.CHUNK_REQUESTS, emitting.wake_reader)
        await (Dispatcher(self.temporal, database).run() if dispatches else asyncio.Future())

    async def _run_ship(self, ship, code):
        settings = ShipSettings.model_construct(
            mysql_dsn=SecretStr(ship),
            kafka=ship,
            capture_url=ship,
            gateway_url="https://shore",
            state_dir=Path(),
            backoff_max_seconds=_BACKOFF_SECONDS,
        )
        state, own_clock = self.disks[ship].open(), _Clock(self.servers[ship])
        own_link = http.Link(settings, state, own_clock, self.links[ship])
        while not state.get(Credentials).token:
            try:
                await own_link.enrol(code)
            except (HawserError, DiskError):
                await asyncio.sleep(1)
        await ShipClient(settings, state, own_link, own_clock).run()
