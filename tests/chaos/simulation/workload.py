"""The course of one simulated run: people work while faults are injected, and then the fleet must settle.

The people are the applications' users on each site, an author who publishes rules, and an arbiter who resolves
conflicts.
"""

import asyncio
from abc import ABC, abstractmethod
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

from hawser.core.base.errors import InvalidInputError, StaleRequestError
from hawser.core.operator.arbitration import ConflictQuery, Decision
from hawser.core.operator.people import Caller, Role
from hawser.core.rules.parsing import parse_rules
from hawser.core.rules.versions import CandidateVersion
from hawser.shore.new_keys import KeepBoth
from hawser.shore.outside_parents import OutsideParentWatcher
from hawser.site.mysql.catalog import read_tables
from hawser.site.mysql.connection import MySQLError, MySQLPool
from hawser.site.mysql.markers import write_fence
from hawser.store.conflicts import arbitration
from hawser.store.db.plans import PlanCache
from hawser.store.downlink import emission
from hawser.store.nodes import config, identity
from hawser.store.operator import waiting
from hawser.store.rules import rules
from hawser.store.uplink import uplink_queries
from ship_agent.storage import outbox
from ship_agent.storage.records import ActiveRules
from tests.chaos import records
from tests.chaos.history import SHORE, Acknowledgement, Checkpoint, History
from tests.chaos.simulation.fleet import Fleet

SETTLING_SECONDS = 600
_ADMINISTRATOR = Caller(name="admin", roles=[Role.ADMINISTRATOR], token=1, expires_at=datetime.max.replace(tzinfo=UTC))
_EMITTING = """
SELECT rule FROM emitting JOIN assignments ON id = assignment GROUP BY rule HAVING count(DISTINCT node) = $1
"""
_UNFINISHED_WORK = """
SELECT 'publication', id, NULL FROM publications WHERE NOT finished
UNION ALL SELECT 'assignment', id, node FROM assignments WHERE state = 'waiting'
UNION ALL SELECT purpose, id, job::text FROM snapshots
WHERE finished_at IS NULL AND (purpose <> 'verify' OR job->>'retry_at' IS NULL)
"""


class UnsettledError(Exception):
    """The fleet still had work to do `SETTLING_SECONDS` after the faults had stopped."""


class Workload(ABC):
    """The base of the workloads. A subclass supplies the tables, rules, writes, arbiter's choices and checker."""

    def __init__(self, world, postgres, tables, schemas):
        self._world, self._random = world, world.random
        ships = [f"ship-{number + 1}" for number in range(world.random.choice([2, 2, 2, 3]))]
        self.history, self._pace_seconds = History(ships, tables), world.random.choice([0.7, 1.5, 3])
        self.fleet = Fleet(world, postgres, ships, schemas, self._record_write)
        self._fault_kinds = [
            "link",
            "link",
            "kill",
            "freeze",
            "mysql",
            "capture",
            "postgres",
            "temporal",
            "grant",
            "clock",
        ]
        self._sites_with_gaps = [SHORE, *ships]
        self._under_rule = set()
        """Each (site, table) whose rule is known to be active."""

    @abstractmethod
    def check(self):
        """Returns each broken promise, with where it was broken."""

    @abstractmethod
    def _record_write(self, site, process, operation):
        """Records a committed row operation for the checker."""

    @abstractmethod
    async def _prepare(self):
        """Writes the first rows, and publishes the rules."""

    @abstractmethod
    def _rule(self, table):
        """Returns the table's rule, as a rule file would have it."""

    @abstractmethod
    async def _write(self, site):
        """Runs one transaction of the application on the site."""

    @abstractmethod
    async def _publish_again(self):
        """Publishes the rule of a random table again, which may make a new version."""

    @abstractmethod
    async def _choose_decision(self, conflict):
        """Returns the fields of the arbiter's decision on the conflict."""

    async def _after_faults(self):  # noqa: B027
        """Finishes whatever the people had begun while the faults lasted."""

    async def _after_settling(self):  # noqa: B027
        """Does whatever the checker needs once the fleet has settled."""

    @abstractmethod
    async def _read_outcome(self, session):
        """Records the conflicts and the final rows for the checker."""

    def joined(self):
        """Returns an `ExitStack` of the patches that join Hawser to the simulation."""
        return self.fleet.joined()

    async def run(self):
        """Starts the fleet, works through a period of faults, waits for the fleet to settle, and reads the outcome."""
        world, random = self._world, self._random
        fleet = asyncio.create_task(self.fleet.run())
        fleet.add_done_callback(lambda _: fleet.cancelled() or world.errors.append(fleet.exception()))
        await self._prepare()
        # In some runs, the faults begin before the ships have enrolled.
        await asyncio.sleep(random.choice([0, 2, 8, 8]))
        world.injects_faults = True
        # Each action is repeated at random intervals, with this mean in seconds.
        actions = [
            (self._record_active_rules, 2),
            (self._arbitrate, 2),
            (self._inject_fault, 4),
            (self._sample_checkpoints, 8),
        ]
        actions += [(partial(self._write, site), self._pace_seconds) for site in self.fleet.servers]
        actions += [
            (self._publish_again, 15),
            (self._change_limits_and_rotate_token, 20),
            (self._sample_acknowledgements, 2),
        ]
        end = world.now() + random.uniform(6, 20)
        tasks = [asyncio.create_task(self._repeat(*action, end)) for action in actions]
        await asyncio.sleep(end - world.now())
        world.injects_faults = False
        world.note("the storm is over")
        await asyncio.gather(*tasks)
        await self._after_faults()
        await self._settle()
        # A worker does this every few seconds, and `hawser wait` does not wait for its next turn.
        await OutsideParentWatcher(self.fleet.database, MySQLPool(SHORE)).check()
        await self._settle()
        await self._after_settling()
        async with self.fleet.database.transaction() as session:
            self.history.results = await self._results(session)
            await self._read_outcome(session)

    async def _repeat(self, act, every_seconds, end):
        """Calls `act` at random intervals until the time `end`."""
        while self._world.now() + (seconds := self._random.expovariate(1 / every_seconds)) < end:
            await asyncio.sleep(seconds)
            await act()

    async def _transact(self, site, change):
        """Runs one transaction that calls `change` a few times. It may be slow, be rolled back, or fail."""
        with suppress(MySQLError):
            mysql = await self.fleet.servers[site].connect()
            try:
                await mysql.rows("BEGIN")
                for _ in range(self._random.choice([1, 1, 2, 4])):
                    await change(mysql)
                await asyncio.sleep(self._random.uniform(0, 4) if self._world.chance(0.05) else 0)
                await mysql.rows("ROLLBACK" if self._world.chance(0.05) else "COMMIT")
            finally:
                mysql.close()

    async def _publish(self, tables):
        """Stores and publishes the tables' rules, as the operator API would."""
        wanted = parse_rules({"rules": [self._rule(table) for table in tables]})
        self._world.note(f"publishing {[rule.model_dump(exclude_defaults=True) for rule in wanted]}")
        async with MySQLPool(SHORE).connection() as mysql:
            shapes = await read_tables(mysql, [rule.shore_table for rule in wanted])
        if not all(shapes[rule.shore_table].find(item.target) for rule in wanted for item in rule.columns):
            self._world.note("a column has just been renamed, so the api would refuse the rule")
            return
        async with self.fleet.database.transaction() as session:
            renames = await emission.read_renames(session)
            candidates = [CandidateVersion(rule, renames.applied_to(shapes[rule.shore_table])) for rule in wanted]
            versions = {
                stored.name: stored.version for stored in await rules.store(session, candidates, "admin", False, ())
            }
            await rules.publish(session, versions, rules.ApprovalContext(_ADMINISTRATOR, own_versions=True))

    async def _change_limits_and_rotate_token(self):
        ship, limit = self._random.choice(self.history.ships), self._random.choice([None, 2048, 16384])
        async with self.fleet.database.transaction() as session:
            await config.change(session, ship, {"up_limit": limit, "down_limit": limit}, "admin")
            await identity.request_rotation(session, ship, "admin")

    async def _record_active_rules(self):
        async with self.fleet.database.session() as session:
            emitting = await session._connection.fetch(_EMITTING, len(self.history.ships))
        self._under_rule |= {(SHORE, rule) for (rule,) in emitting}
        for ship, disk in self.fleet.disks.items():
            active = map(disk.state.assignment, disk.state.get(ActiveRules).rules)
            self._under_rule |= {(ship, assignment.rule.name) for assignment in active}

    async def _arbitrate(self):
        """Tries to resolve each conflict that waits for a person, and returns those conflicts."""
        async with self.fleet.database.session() as session:
            queue = await arbitration.find(session, ConflictQuery(state="AWAITING_MANUAL"))
        for conflict in queue:
            choice = await self._choose_decision(conflict)
            decision = Decision(**choice, revision=conflict.revision, reason="Looked at.")
            await asyncio.sleep(self._random.uniform(0, 0.5))
            with suppress(StaleRequestError, InvalidInputError, MySQLError):
                async with self.fleet.database.transaction() as session:
                    act = KeepBoth(session, MySQLPool(SHORE), {}) if decision.keep_both else arbitration.resolve
                    with self._world.time_stopped():
                        await arbitration.decide(session, PlanCache(), conflict.id, act, decision, "admin")
                self._world.note(f"conflict {conflict.id} of {conflict.node}, {conflict.rule} {conflict.key}: {choice}")
        return queue

    async def _inject_fault(self):
        """Injects one random fault into a link, a process or a server."""
        world, fleet, random = self._world, self.fleet, self._random
        site, ship = random.choice(list(fleet.servers)), random.choice(self.history.ships)
        process, seconds = random.choice(list(world.processes.values())), random.expovariate(0.25)
        kind = random.choice(self._fault_kinds)
        if kind == "gap" and site not in self._sites_with_gaps:
            site = random.choice(self._sites_with_gaps)
        world.fault(kind, f"{site} {ship} {process.name} {seconds:.1f}")
        match kind:
            case "link":
                fleet.links[ship].down_until = world.now() + 2 * seconds
            case "kill":
                process.kill()
            case "freeze":
                world.processes[f"worker-{random.randint(1, 2)}"].frozen_until = world.now() + 8 + seconds
            case "postgres":
                fleet.database.down_until = world.now() + seconds / 2
            case "temporal":
                fleet.temporal.lose_state()
            case "clock":
                fleet.servers[ship].clock_ahead_seconds = random.choice([-1, 0, 1]) * 365 * 86400
            case _:
                self._inject_site_fault(kind, site, seconds)

    def _inject_site_fault(self, kind, site, seconds):
        """Injects a fault into the site's MySQL server or its capture."""
        server, capture = self.fleet.servers[site], self.fleet.captures[site]
        match kind:
            case "mysql":
                server.crash(seconds / 2)
            case "capture":
                capture.restart(seconds)
            case "gap":
                capture.lose_binlog(2 * seconds)
            case "grant":
                table = server.tables[f"fleet.{self._random.choice(self.history.tables).name}"]
                table.denied = True
                asyncio.get_running_loop().call_later(seconds, setattr, table, "denied", False)

    async def _results(self, session):
        def is_write(event):
            """Returns whether the event is an application's write. A load's repairs have a marker's position."""
            positions = self.fleet.captures[event.node if event.direction == "up" else SHORE].business_positions
            return event.source_position is None or event.source_position in positions

        return await records.read_results(session, is_write=is_write)

    async def _sample_checkpoints(self):
        """Adds each checkpoint to the history, with the results that exist at that moment."""
        async with self.fleet.database.transaction() as session:
            marks = [(ship, "up", outbox.positions(disk.state)[1]) for ship, disk in self.fleet.disks.items()]
            marks += await session._connection.fetch("SELECT node, 'down', checkpoint FROM deliveries")
            finished = frozenset(result.id for result in await self._results(session))
        self.history.checkpoints += [Checkpoint(*mark, finished) for mark in marks]

    async def _sample_acknowledgements(self):
        """Adds to the history how far each ship has been acknowledged, and how far the shore has stored its changes."""
        async with self.fleet.database.transaction() as session:
            for ship, disk in self.fleet.disks.items():
                stored = dict(map(tuple, await uplink_queries.received_marks(session, ship)))
                self.history.acknowledgements += [
                    Acknowledgement(ship, rule, flow.received, stored.get(rule, 0))
                    for rule, flow in outbox.flows(disk.state).items()
                ]

    async def _settle(self):
        """Waits until Hawser reports that nothing is outstanding, as `hawser wait` and `rules apply --wait` do.

        It resolves conflicts meanwhile, and raises `UnsettledError` at the deadline.
        """
        deadline, fence = self._world.now() + SETTLING_SECONDS, partial(write_fence, MySQLPool(SHORE))
        wait, outstanding = None, {}
        while self._world.now() < deadline:
            await asyncio.sleep(1)
            with suppress(MySQLError):
                async with self.fleet.database.session() as session:
                    if wait or not (outstanding := await session._connection.fetch(_UNFINISHED_WORK)):
                        wait = wait or await waiting.raise_barriers(session, None)
                        outstanding = (await waiting.outstanding(session, wait, fence, explain=False)).outstanding
                if await self._arbitrate():
                    wait = None
                elif not outstanding:
                    return
        raise UnsettledError(str(outstanding))
