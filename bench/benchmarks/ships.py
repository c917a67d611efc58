"""Runs 1,000 simulated ships against the real gateway, worker, PostgreSQL, MySQL and Temporal."""

import asyncio
import os
import signal
import ssl
import statistics
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager

import psutil
from temporalio.client import Client

from bench.harness.gateway_caller import SimulatedNetwork, Traffic
from bench.harness.simulated_ship import RULES, TABLES, UP, SimulatedShip
from bench.harness.testbed import SHIP, Figure, Testbed, cpu_seconds
from hawser.core.base.errors import HawserError
from hawser.sandbox.install import connect_mysql
from hawser.sandbox.layout import SHORE
from hawser.sandbox.process import LaunchSpec, Process
from hawser.sandbox.sandbox import Sandbox
from hawser.sandbox.servers import HAWSER
from hawser.sandbox.toolchain import print_progress
from hawser.store.db.database import Database
from hawser.store.nodes import identity

_SHIPS = 1000
_BATCHES_PER_SECOND = 108
"""The rate that the shore can accept on two cores that also run its databases and the ships. Replicas share it."""
_STEADY_SECONDS = 60
_OUTAGE_SECONDS = 60
_TIMEOUT_SECONDS = 600


def _p95(values: Sequence[float]) -> float:
    return statistics.quantiles(values, n=20)[-1]


async def _wait_until(is_done: Callable[[], object]) -> float:
    """Waits for a condition, and returns the seconds that it took."""
    started = time.monotonic()
    async with asyncio.timeout(_TIMEOUT_SECONDS):
        while not is_done():  # noqa: ASYNC110
            await asyncio.sleep(0.2)
    return time.monotonic() - started


class _FleetTrial:
    """Takes the simulated fleet through the benchmark's phases, and collects the figures."""

    def __init__(self, testbed: Testbed) -> None:
        self._testbed = testbed
        self._layout = testbed.layout
        tls = ssl.create_default_context(cafile=self._layout.ca_file)
        self._network = SimulatedNetwork(tls, [self._layout.port("shore/gateway")])
        self._ships = [SimulatedShip(self._network, number) for number in range(_SHIPS)]
        self._visible = [0] * _SHIPS
        """For each ship, how many of its rows the shore's MySQL has."""
        self._delays: list[float] = []
        """The seconds from commit to visible of each row that has arrived in this phase."""
        self.replicas: list[Process] = []
        self.figures: list[Figure] = []

    def _record(self, name: str, hawser: str, peer: str = "", target: str = "", met: bool = True) -> None:
        print_progress(f"  {name}: {hawser}")
        self.figures.append(Figure(name, hawser, peer, target, met))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            self._network.up.set()
            codes = await self._add_nodes()
            tasks = [group.create_task(ship.run(code)) for ship, code in zip(self._ships, codes, strict=True)]
            await _wait_until(lambda: all(ship.has_sent_heartbeat for ship in self._ships))
            started = time.monotonic()
            await asyncio.to_thread(self._testbed.publish, RULES)
            self._record(f"Publishing two rules to {_SHIPS:,} ships", f"{time.monotonic() - started:.0f} s")
            tasks.append(group.create_task(self._watch_shore()))
            writing = group.create_task(self._write_forever())
            await asyncio.sleep(20)
            await self._await_catch_up()
            await self._measure_steady_state()
            await self._measure_reconnection()
            await self._measure_broadcast()
            await self._switch_to_replicas()
            await self._measure_replicas()
            writing.cancel()
            await asyncio.to_thread(self._reconcile)
            for task in tasks:
                task.cancel()

    async def _add_nodes(self) -> list[str]:
        """Adds the ships on the shore, and returns their enrolment codes."""
        async with Database.open(self._layout.postgres_dsn("hawser")) as database, database.transaction() as session:
            return [(await identity.add_node(session, ship.node, {}, "bench"))[0] for ship in self._ships]

    async def _write_forever(self) -> None:
        """Makes each ship write once a second, each at its own moment."""
        started = time.monotonic()
        count = 0
        while True:
            await asyncio.sleep(0.02)
            while count < (time.monotonic() - started) * _SHIPS:
                self._ships[count % _SHIPS].write()
                count += 1

    async def _watch_shore(self) -> None:
        """Polls the shore's MySQL, and records the delay of each row as it becomes visible."""
        with connect_mysql(self._layout, SHORE) as connection, connection.cursor() as cursor:
            while True:
                await asyncio.to_thread(cursor.execute, "SELECT ship, MAX(n) + 1 FROM position GROUP BY ship")
                now = time.monotonic()
                for ship, rows in cursor.fetchall():
                    self._delays += [now - at for at in self._ships[ship].inserted_at[self._visible[ship] : rows]]
                    self._visible[ship] = rows
                await asyncio.sleep(0.25)

    async def _await_catch_up(self) -> float:
        """Waits until all that has been inserted by now is visible, and returns the seconds that it took."""
        written = [len(ship.inserted_at) for ship in self._ships]
        return await _wait_until(
            lambda: all(visible >= rows for visible, rows in zip(self._visible, written, strict=True))
        )

    @asynccontextmanager
    async def _phase(self) -> AsyncIterator[Traffic]:
        """Starts the measurements afresh. A phase ends once its changes are visible, so that the slowest count too."""
        self._network.traffic = Traffic()
        self._delays = []
        yield self._network.traffic
        await self._await_catch_up()

    async def _history_events(self) -> int:
        client = await Client.connect(str(self._layout.description()["temporal_address"]))
        events = 0
        async for workflow in client.list_workflows():
            description = await client.get_workflow_handle(workflow.id, run_id=workflow.run_id).describe()
            events += description.history_length or 0
        return events

    def _cpu_seconds(self) -> dict[str, float]:
        shore = {
            name.partition("/")[2]: seconds
            for name, seconds in self._testbed.cpu_seconds().items()
            if name.startswith(SHORE)
        }
        return shore | {"the simulated ships": sum(psutil.Process(os.getpid()).cpu_times()[:2])}

    async def _measure_steady_state(self) -> None:
        events_before = await self._history_events()
        cpu_before = self._cpu_seconds()
        started = time.monotonic()
        async with self._phase() as traffic:
            await asyncio.sleep(_STEADY_SECONDS)
        seconds = time.monotonic() - started
        p95 = _p95(self._delays)
        batches = len(traffic.seconds["batches"])
        used = {name: (total - cpu_before[name]) / seconds for name, total in self._cpu_seconds().items()}
        changes = traffic.batch_changes
        events = await self._history_events() - events_before
        self._record("Commit to visible, P95, at a change a second each", f"{p95:.1f} s", "", "under 10 s", p95 < 10)
        self._record("Changes a second", f"{changes / seconds:,.0f}")
        online = sum(node["online"] for node in await asyncio.to_thread(self._testbed.hawser, "nodes", "list"))
        self._record("Nodes online, and most that sent at once", f"{online:,} and {traffic.most_sending:,}")
        self._record("A batch", f"{changes / batches:.1f} changes of {traffic.batch_bytes / changes:.0f} bytes")
        calls = (f"{name} {_p95(traffic.seconds[name]) * 1000:,.0f} ms" for name in ("batches", "report"))
        self._record("Requests, P95", ", ".join(calls))
        self._record("Network, before TLS", f"{traffic.http_bytes / seconds / 1024:,.0f} KiB/s")
        self._record("Told to wait", f"{traffic.waited_seconds:.1f} s in all, {traffic.refusals} refusals")
        self._record("Share of a core", ", ".join(f"{name} {share:.0%}" for name, share in used.items()))
        peaks = {
            name: self._testbed.sandbox.process(f"{SHORE}/{name}").peak_memory_bytes() for name in ("gateway", "worker")
        }
        self._record("Peak memory", ", ".join(f"{name} {size >> 20} MiB" for name, size in peaks.items()))
        self._record(
            "Temporal's history events meanwhile", str(events), f"{changes:,} changes", "under 100", events < 100
        )
        self._record("Calls with no answer", str(traffic.lost_calls), "", "none", not traffic.lost_calls)

    async def _measure_reconnection(self) -> None:
        """Cuts every link for a while, and then lets all ships return at once."""
        self._network.up.clear()
        for ship in self._ships:
            ship.drop_connections()
        await asyncio.sleep(_OUTAGE_SECONDS)
        self._network.traffic = traffic = Traffic()
        # Each row stands for two changes: an insert and an update.
        waiting = sum(ship.written for ship in self._ships) - 2 * sum(self._visible)
        self._network.up.set()
        seconds = await self._await_catch_up()
        self._record(
            f"All return at once after {_OUTAGE_SECONDS} s, until their {waiting:,} changes are visible",
            f"{seconds:.0f} s, {traffic.refusals} refusals, {traffic.lost_calls} calls with no answer",
            target="no error but a refusal",
            met=not traffic.lost_calls,
        )
        await self._await_catch_up()

    async def _measure_broadcast(self) -> None:
        async with self._phase():
            await asyncio.to_thread(self._testbed.sql, SHORE, "INSERT INTO notice VALUES (1, 'To all ships')")
            seconds = await _wait_until(lambda: all(ship.notices for ship in self._ships))
            await asyncio.sleep(_STEADY_SECONDS)
        self._record(
            "One shore change reaches all", f"{seconds:.1f} s; uploads' P95 meanwhile {_p95(self._delays):.1f} s"
        )

    def _start_replica(self, role: str, slot: int) -> None:
        process = self._testbed.sandbox.process(f"{SHORE}/{role}-{slot}")
        port = self._layout.port(f"{role}/{slot}")
        process.folder.mkdir()
        self.replicas.append(process)
        variables = {
            "HAWSER_GATEWAY_PORT": str(port),
            "HAWSER_BATCHES_PER_SECOND": str(_BATCHES_PER_SECOND / 3),
            "HAWSER_HEALTH_PORT": str(self._layout.port(f"{role}/{slot}/ok")),
        }
        command = [*HAWSER, "serve", role, "--config", str(self._layout.config(SHORE))]
        process.start(LaunchSpec(command, "has started" if role == "worker" else "Uvicorn running on https", variables))

    async def _switch_to_replicas(self) -> None:
        """Replaces the sandbox's gateway and worker by three replicas of each."""
        for slot in range(3):
            for role in ("gateway", "worker"):
                await asyncio.to_thread(self._start_replica, role, slot)
        self._network.gateways = [self._layout.port(f"gateway/{slot}") for slot in range(3)]
        for role in ("gateway", "worker"):
            self._testbed.sandbox.kill(f"{SHORE}/{role}")
        await self._await_catch_up()
        await self._await_catch_up()

    async def _measure_replicas(self) -> None:
        """Measures how the replicas share the work, and then kills the busiest of each role."""
        pids = {replica.name.partition("/")[2]: running.pid for replica in self.replicas if (running := replica.find())}
        before = {name: cpu_seconds(pid) for name, pid in pids.items()}
        started = time.monotonic()
        async with self._phase():
            await asyncio.sleep(_STEADY_SECONDS / 2)
        used = {name: (cpu_seconds(pid) - before[name]) / (time.monotonic() - started) for name, pid in pids.items()}
        shares = ", ".join(f"{name} {share:.0%}" for name, share in sorted(used.items()))
        self._record("Three of each role: share of a core", f"{shares}; P95 {_p95(self._delays):.1f} s")
        for role in ("gateway", "worker"):
            busiest = max((name for name in used if name.startswith(role)), key=used.__getitem__)
            self._testbed.sandbox.process(f"{SHORE}/{busiest}").stop(signal.SIGKILL)
        await asyncio.sleep(1)
        seconds = await self._await_catch_up()
        self._record("The busiest of each is killed: all are visible again after", f"{seconds:.0f} s")

    def _reconcile(self) -> None:
        """Checks that every change, in both directions, has taken effect exactly once."""
        self._testbed.sandbox.start(f"{SHORE}/gateway")
        self._testbed.hawser("wait", "--timeout", str(_TIMEOUT_SECONDS))
        written = sum(ship.written for ship in self._ships)
        flows = [flow for flow in self._testbed.hawser("status")["flows"] if flow["rule"] == UP]
        applied = sum(flow["applied"] for flow in flows)
        not_applied = sum(flow["rejected"] + flow["conflicted"] for flow in flows)
        effects = self._testbed.sql(SHORE, "SELECT ship, SUM(1 + (state = 'confirmed')) FROM position GROUP BY ship")
        rows_agree = dict(effects) == {ship.number: ship.written for ship in self._ships}
        notified_once = all(ship.notices == [(1, "To all ships")] for ship in self._ships)
        met = rows_agree and applied == written and not not_applied and notified_once
        self._record("Applied in all", f"{applied:,}", f"written: {written:,}", "each once, both ways", met)


def ships(sandbox: Sandbox) -> Iterator[Figure]:
    """Runs the benchmark in a sandbox of its own, since every ship gets every rule."""
    trial = None
    try:
        sandbox.up()
        with sandbox.layout.config(SHORE).open("a") as config:
            config.write(f"batches_per_second = {_BATCHES_PER_SECOND}\n")
        sandbox.kill(f"{SHORE}/gateway")
        sandbox.start(f"{SHORE}/gateway")
        testbed = Testbed(sandbox)
        for site in (SHIP, SHORE):
            testbed.sql(site, TABLES)
        trial = _FleetTrial(testbed)
        asyncio.run(trial.run())
    except* TimeoutError:
        raise HawserError(f"The fleet has not caught up after {_TIMEOUT_SECONDS} s.") from None
    finally:
        for replica in trial.replicas if trial else ():
            replica.stop(signal.SIGKILL)
        sandbox.down(wipe=True)
    yield from trial.figures
