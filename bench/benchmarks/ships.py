"""1,000 simulated ships against the real gateway, worker, PostgreSQL, MySQL and Temporal."""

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

from bench.harness.gateway_caller import Sea, Traffic
from bench.harness.simulated_ship import RULES, TABLES, UP, SimulatedShip
from bench.stage import SHIP, Figure, Stage, cpu_seconds
from hawser.core.base.errors import HawserError
from hawser.sandbox.fleet import Sandbox
from hawser.sandbox.install import connect_mysql
from hawser.sandbox.layout import SHORE
from hawser.sandbox.process import Launch, Process
from hawser.sandbox.servers import HAWSER
from hawser.sandbox.toolchain import print_progress
from hawser.store.db.database import Database
from hawser.store.nodes import identity

_SHIPS = 1000
_BATCHES_PER_SECOND = 108
"""What the shore can take on two cores that also run its databases and the ships. Replicas share it."""
_STEADY_SECONDS = 60
_OUTAGE_SECONDS = 60
_PATIENCE_SECONDS = 600


def _p95(values: Sequence[float]) -> float:
    return statistics.quantiles(values, n=20)[-1]


async def _until(is_done: Callable[[], object]) -> float:
    """Gives the seconds that it took."""
    started = time.monotonic()
    async with asyncio.timeout(_PATIENCE_SECONDS):
        while not is_done():  # noqa: ASYNC110
            await asyncio.sleep(0.2)
    return time.monotonic() - started


class _Trial:
    def __init__(self, stage: Stage) -> None:
        self._stage, self._layout = stage, stage.layout
        self._sea = Sea(ssl.create_default_context(cafile=stage.layout.ca_file), [stage.layout.port("shore/gateway")])
        self._ships = [SimulatedShip(self._sea, number) for number in range(_SHIPS)]
        self._visible, self._delays = [0] * _SHIPS, list[float]()
        self.replicas: list[Process] = []
        self.figures: list[Figure] = []

    def _tell(self, name: str, hawser: str, peer: str = "", target: str = "", met: bool = True) -> None:
        print_progress(f"  {name}: {hawser}")
        self.figures.append(Figure(name, hawser, peer, target, met))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            self._sea.up.set()
            tasks = [
                group.create_task(ship.run(code)) for ship, code in zip(self._ships, await self._add(), strict=True)
            ]
            await _until(lambda: all(ship.has_reported for ship in self._ships))
            started = time.monotonic()
            await asyncio.to_thread(self._stage.publish, RULES)
            self._tell(f"Publishing two rules to {_SHIPS:,} ships", f"{time.monotonic() - started:.0f} s")
            tasks += [group.create_task(self._watch()), writing := group.create_task(self._write())]
            await asyncio.sleep(20)
            await self._caught_up()
            await self._steady()
            await self._storm()
            await self._broadcast()
            await self._lose_replicas()
            writing.cancel()
            await asyncio.to_thread(self._reconcile)
            for task in tasks:
                task.cancel()

    async def _add(self) -> list[str]:
        async with Database.open(self._layout.postgres_dsn("hawser")) as database, database.transaction() as session:
            return [(await identity.add_node(session, ship.node, {}, "bench"))[0] for ship in self._ships]

    async def _write(self) -> None:
        """Each ship writes once a second, at its own moment."""
        started, count = time.monotonic(), 0
        while True:
            await asyncio.sleep(0.02)
            while count < (time.monotonic() - started) * _SHIPS:
                self._ships[count % _SHIPS].write()
                count += 1

    async def _watch(self) -> None:
        with connect_mysql(self._layout, SHORE) as connection, connection.cursor() as cursor:
            while True:
                await asyncio.to_thread(cursor.execute, "SELECT ship, MAX(n) + 1 FROM position GROUP BY ship")
                now = time.monotonic()
                for ship, rows in cursor.fetchall():
                    self._delays += [now - at for at in self._ships[ship].inserted_at[self._visible[ship] : rows]]
                    self._visible[ship] = rows
                await asyncio.sleep(0.25)

    async def _caught_up(self) -> float:
        """Gives the seconds until all that has been written by now is visible."""
        written = [len(ship.inserted_at) for ship in self._ships]
        return await _until(lambda: all(map(int.__ge__, self._visible, written)))

    @asynccontextmanager
    async def _phase(self) -> AsyncIterator[Traffic]:
        """It ends once its changes are visible, so that the slowest count too."""
        self._sea.traffic, self._delays = Traffic(), []
        yield self._sea.traffic
        await self._caught_up()

    async def _history_events(self) -> int:
        client, events = await Client.connect(str(self._layout.description()["temporal_address"])), 0
        async for each in client.list_workflows():
            events += (await client.get_workflow_handle(each.id, run_id=each.run_id).describe()).history_length or 0
        return events

    def _cpu_seconds(self) -> dict[str, float]:
        shore = {name.partition("/")[2]: it for name, it in self._stage.cpu_seconds().items() if name.startswith(SHORE)}
        return shore | {"the simulated ships": sum(psutil.Process(os.getpid()).cpu_times()[:2])}

    async def _steady(self) -> None:
        events, cpu, started = await self._history_events(), self._cpu_seconds(), time.monotonic()
        async with self._phase() as traffic:
            await asyncio.sleep(_STEADY_SECONDS)
        seconds, p95, batches = time.monotonic() - started, _p95(self._delays), len(traffic.seconds["batches"])
        used = {name: (total - cpu[name]) / seconds for name, total in self._cpu_seconds().items()}
        changes, events = traffic.batch_changes, await self._history_events() - events
        self._tell("Commit to visible, P95, at a change a second each", f"{p95:.1f} s", "", "under 10 s", p95 < 10)
        self._tell("Changes a second", f"{changes / seconds:,.0f}")
        online = sum(node["online"] for node in await asyncio.to_thread(self._stage.hawser, "nodes", "list"))
        self._tell("Nodes online, and most that sent at once", f"{online:,} and {traffic.most_sending:,}")
        self._tell("A batch", f"{changes / batches:.1f} changes of {traffic.batch_bytes / changes:.0f} bytes")
        calls = (f"{name} {_p95(traffic.seconds[name]) * 1000:,.0f} ms" for name in ("batches", "report"))
        self._tell("Requests, P95", ", ".join(calls))
        self._tell("Network, before TLS", f"{traffic.http_bytes / seconds / 1024:,.0f} KiB/s")
        self._tell("Told to wait", f"{traffic.resting_seconds:.1f} s in all, {traffic.refusals} refusals")
        self._tell("Share of a core", ", ".join(f"{name} {share:.0%}" for name, share in used.items()))
        peaks = {
            name: self._stage.fleet.process(f"{SHORE}/{name}").peak_memory_bytes() for name in ("gateway", "worker")
        }
        self._tell("Peak memory", ", ".join(f"{name} {size >> 20} MiB" for name, size in peaks.items()))
        self._tell(
            "Temporal's history events meanwhile", str(events), f"{changes:,} changes", "under 100", events < 100
        )
        self._tell("Calls with no answer", str(traffic.lost_calls), "", "none", not traffic.lost_calls)

    async def _storm(self) -> None:
        self._sea.up.clear()
        for ship in self._ships:
            ship.drop()
        await asyncio.sleep(_OUTAGE_SECONDS)
        self._sea.traffic = traffic = Traffic()
        waiting = sum(ship.written for ship in self._ships) - 2 * sum(self._visible)
        self._sea.up.set()
        self._tell(
            f"All return at once after {_OUTAGE_SECONDS} s, until their {waiting:,} changes are visible",
            f"{await self._caught_up():.0f} s, {traffic.refusals} refusals, {traffic.lost_calls} calls with no answer",
            target="no error but a refusal",
            met=not traffic.lost_calls,
        )
        await self._caught_up()

    async def _broadcast(self) -> None:
        async with self._phase():
            await asyncio.to_thread(self._stage.sql, SHORE, "INSERT INTO notice VALUES (1, 'To all ships')")
            seconds = await _until(lambda: all(ship.notices for ship in self._ships))
            await asyncio.sleep(_STEADY_SECONDS)
        self._tell(
            "One shore change reaches all", f"{seconds:.1f} s; uploads' P95 meanwhile {_p95(self._delays):.1f} s"
        )

    def _start_replica(self, role: str, slot: int) -> None:
        process, port = self._stage.fleet.process(f"{SHORE}/{role}-{slot}"), self._layout.port(f"{role}/{slot}")
        process.folder.mkdir()
        self.replicas.append(process)
        variables = {
            "HAWSER_GATEWAY_PORT": str(port),
            "HAWSER_BATCHES_PER_SECOND": str(_BATCHES_PER_SECOND / 3),
            "HAWSER_HEALTH_PORT": str(self._layout.port(f"{role}/{slot}/ok")),
        }
        command = [*HAWSER, "serve", role, "--config", str(self._layout.config(SHORE))]
        process.start(Launch(command, "has started" if role == "worker" else "Uvicorn running on https", variables))

    async def _lose_replicas(self) -> None:
        for slot in range(3):
            for role in ("gateway", "worker"):
                await asyncio.to_thread(self._start_replica, role, slot)
        self._sea.gateways = [self._layout.port(f"gateway/{slot}") for slot in range(3)]
        for role in ("gateway", "worker"):
            self._stage.fleet.kill(f"{SHORE}/{role}")
        await self._caught_up()
        await self._caught_up()
        pids = {each.name.partition("/")[2]: found.pid for each in self.replicas if (found := each.find())}
        before, started = {name: cpu_seconds(pid) for name, pid in pids.items()}, time.monotonic()
        async with self._phase():
            await asyncio.sleep(_STEADY_SECONDS / 2)
        used = {name: (cpu_seconds(pid) - before[name]) / (time.monotonic() - started) for name, pid in pids.items()}
        shares = ", ".join(f"{name} {share:.0%}" for name, share in sorted(used.items()))
        self._tell("Three of each role: share of a core", f"{shares}; P95 {_p95(self._delays):.1f} s")
        busiest = [
            max((it for it in used if it.startswith(role)), key=used.__getitem__) for role in ("gateway", "worker")
        ]
        for name in busiest:
            self._stage.fleet.process(f"{SHORE}/{name}").stop(signal.SIGKILL)
        await asyncio.sleep(1)
        self._tell("The busiest of each is killed: all are visible again after", f"{await self._caught_up():.0f} s")

    def _reconcile(self) -> None:
        self._stage.fleet.start(f"{SHORE}/gateway")
        self._stage.hawser("wait", "--timeout", str(_PATIENCE_SECONDS))
        written = sum(ship.written for ship in self._ships)
        flows = [flow for flow in self._stage.hawser("status")["flows"] if flow["rule"] == UP]
        applied, other = (
            sum(it[name] for it in flows for name in names) for names in (["applied"], ["rejected", "conflicted"])
        )
        effects = self._stage.sql(SHORE, "SELECT ship, SUM(1 + (state = 'confirmed')) FROM position GROUP BY ship")
        whole = dict(effects) == {ship.number: ship.written for ship in self._ships} and (applied, other) == (
            written,
            0,
        )
        once = all(ship.notices == [(1, "To all ships")] for ship in self._ships)
        self._tell("Applied in all", f"{applied:,}", f"written: {written:,}", "each once, both ways", whole and once)


def ships(fleet: Sandbox) -> Iterator[Figure]:
    """In a sandbox of its own, since every ship gets every rule."""
    trial = None
    try:
        fleet.up()
        with fleet.layout.config(SHORE).open("a") as config:
            config.write(f"batches_per_second = {_BATCHES_PER_SECOND}\n")
        fleet.kill(f"{SHORE}/gateway")
        fleet.start(f"{SHORE}/gateway")
        stage = Stage(fleet)
        for site in (SHIP, SHORE):
            stage.sql(site, TABLES)
        asyncio.run((trial := _Trial(stage)).run())
    except* TimeoutError:
        raise HawserError(f"The fleet has not caught up after {_PATIENCE_SECONDS} s.") from None
    finally:
        for replica in trial.replicas if trial else ():
            replica.stop(signal.SIGKILL)
        fleet.down(wipe=True)
    yield from trial.figures
