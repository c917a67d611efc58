"""One seed's story: crews, an author and an arbiter work through a storm of faults. Then the fleet must settle."""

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
from hawser.site.mysql.catalog import read_tables
from hawser.site.mysql.connection import MySQLError, MySQLPool
from hawser.site.mysql.markers import write_fence
from hawser.store.conflicts import arbitration
from hawser.store.db.plans import Plans
from hawser.store.downlink import emission
from hawser.store.nodes import config, identity
from hawser.store.operator import waiting
from hawser.store.rules import rules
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
_UNDER_WAY = """
SELECT 'publication', id, NULL FROM publications WHERE NOT finished
UNION ALL SELECT 'assignment', id, node FROM assignments WHERE state = 'waiting'
UNION ALL SELECT purpose, id, job::text FROM snapshots
WHERE finished_at IS NULL AND (purpose <> 'verify' OR job->>'retry_at' IS NULL)
"""


class UnsettledError(Exception):
    pass


class Voyage(ABC):
    """A subclass brings the tables, their rules, the writes, the arbiter's choices and the checker."""

    def __init__(self, world, postgres, tables, schemas):
        self._world, self._random = world, world.random
        ships = [f"ship-{number + 1}" for number in range(world.random.choice([2, 2, 2, 3]))]
        self.history, self._pace_seconds = History(ships, tables), world.random.choice([0.7, 1.5, 3])
        self.fleet = Fleet(world, postgres, ships, schemas, self._note_write)
        self._faults = ["link", "link", "kill", "freeze", "mysql", "capture", "postgres", "temporal", "grant", "clock"]
        self._sites_with_gaps = [SHORE, *ships]
        self._under_rule = set()
        """The sites and tables whose rule is known to be active."""

    @abstractmethod
    def check(self):
        """Gives each broken promise, with where it was broken."""

    @abstractmethod
    def _note_write(self, site, process, operation): ...

    @abstractmethod
    async def _prepare(self):
        """Writes the first rows, and publishes the rules."""

    @abstractmethod
    def _rule(self, table): ...

    @abstractmethod
    async def _write(self, site): ...

    @abstractmethod
    async def _publish_again(self): ...

    @abstractmethod
    async def _decision(self, conflict):
        """Gives the fields of the arbiter's decision."""

    async def _after_storm(self):  # noqa: B027
        """Finishes whatever the people had begun."""

    @abstractmethod
    async def _read_outcome(self, session): ...

    async def sail(self):
        world, random = self._world, self._random
        fleet = asyncio.create_task(self.fleet.run())
        fleet.add_done_callback(lambda _: fleet.cancelled() or world.errors.append(fleet.exception()))
        await self._prepare()
        # Some storms begin before the ships have enrolled.
        await asyncio.sleep(random.choice([0, 2, 8, 8]))
        world.stormy = True
        habits = [(self._watch_rules, 2), (self._arbitrate, 2), (self._upset, 4), (self._look_at_checkpoints, 8)]
        habits += [(partial(self._write, site), self._pace_seconds) for site in self.fleet.servers]
        habits += [(self._publish_again, 15), (self._govern, 20), (self._look_at_acknowledgements, 2)]
        end = world.now() + random.uniform(6, 20)
        tasks = [asyncio.create_task(self._keep_doing(*habit, end)) for habit in habits]
        await asyncio.sleep(end - world.now())
        world.stormy = False
        world.note("the storm is over")
        await asyncio.gather(*tasks)
        await self._after_storm()
        await self._settle()
        async with self.fleet.database.transaction() as session:
            self.history.results = await self._results(session)
            await self._read_outcome(session)

    async def _keep_doing(self, act, every_seconds, end):
        while self._world.now() + (seconds := self._random.expovariate(1 / every_seconds)) < end:
            await asyncio.sleep(seconds)
            await act()

    async def _transact(self, site, change):
        """One transaction of the application, which makes a few changes."""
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
            versions = {each.name: each.version for each in await rules.store(session, candidates, "admin", False, ())}
            await rules.publish(session, versions, rules.Approving(_ADMINISTRATOR, own_versions=True))

    async def _govern(self):
        ship, limit = self._random.choice(self.history.ships), self._random.choice([None, 2048, 16384])
        async with self.fleet.database.transaction() as session:
            await config.change(session, ship, {"up_limit": limit, "down_limit": limit}, "admin")
            await identity.ask_rotation(session, ship, "admin")

    async def _watch_rules(self):
        async with self.fleet.database.session() as session:
            emitting = await session._connection.fetch(_EMITTING, len(self.history.ships))
        self._under_rule |= {(SHORE, rule) for (rule,) in emitting}
        for ship, disk in self.fleet.disks.items():
            active = map(disk.state.assignment, disk.state.get(ActiveRules).rules)
            self._under_rule |= {(ship, each.rule.name) for each in active}

    async def _arbitrate(self):
        async with self.fleet.database.session() as session:
            queue = await arbitration.find(session, ConflictQuery(state="AWAITING_MANUAL"))
        for conflict in queue:
            choice = await self._decision(conflict)
            decision = Decision(**choice, revision=conflict.revision, reason="Looked at.")
            await asyncio.sleep(self._random.uniform(0, 0.5))
            with suppress(StaleRequestError, InvalidInputError):
                async with self.fleet.database.transaction() as session:
                    await arbitration.decide(session, Plans(), conflict.id, arbitration.resolve, decision, "admin")
                self._world.note(f"conflict {conflict.id} of {conflict.node}, {conflict.rule} {conflict.key}: {choice}")
        return queue

    async def _upset(self):
        world, fleet, random = self._world, self.fleet, self._random
        site, ship = random.choice(list(fleet.servers)), random.choice(self.history.ships)
        process, seconds = random.choice(list(world.processes.values())), random.expovariate(0.25)
        kind = random.choice(self._faults)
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
            case "mysql":
                fleet.servers[site].crash(seconds / 2)
            case "capture":
                fleet.captures[site].restart(seconds)
            case "gap":
                fleet.captures[site].lose_binlog(2 * seconds)
            case "postgres":
                fleet.database.down_until = world.now() + seconds / 2
            case "temporal":
                fleet.temporal.lose_state()
            case "grant":
                table = fleet.servers[site].tables[f"fleet.{random.choice(self.history.tables).name}"]
                table.denied = True
                asyncio.get_running_loop().call_later(seconds, setattr, table, "denied", False)
            case "clock":
                fleet.servers[ship].clock_ahead_seconds = random.choice([-1, 0, 1]) * 365 * 86400

    async def _results(self, session):
        def is_write(event):
            """A load's repairs have the position of a marker."""
            positions = self.fleet.captures[event.node if event.direction == "up" else SHORE].business_positions
            return event.source_position is None or event.source_position in positions

        return await records.read_results(session, is_write=is_write)

    async def _look_at_checkpoints(self):
        async with self.fleet.database.transaction() as session:
            marks = [(ship, "up", outbox.positions(disk.state)[1]) for ship, disk in self.fleet.disks.items()]
            marks += await session._connection.fetch("SELECT node, 'down', checkpoint FROM deliveries")
            finished = frozenset(result.id for result in await self._results(session))
        self.history.checkpoints += [Checkpoint(*mark, finished) for mark in marks]

    async def _look_at_acknowledgements(self):
        async with self.fleet.database.transaction() as session:
            for ship, disk in self.fleet.disks.items():
                stored = dict(map(tuple, await session.all("received_marks", ship)))
                self.history.acknowledgements += [
                    Acknowledgement(ship, rule, flow.received, stored.get(rule, 0))
                    for rule, flow in outbox.flows(disk.state).items()
                ]

    async def _settle(self):
        """By Hawser's own word, as `hawser wait` and `rules apply --wait` give it."""
        deadline, fence = self._world.now() + SETTLING_SECONDS, partial(write_fence, MySQLPool(SHORE))
        wait, left = None, {}
        while self._world.now() < deadline:
            await asyncio.sleep(1)
            with suppress(MySQLError):
                async with self.fleet.database.session() as session:
                    if not wait and (left := await session._connection.fetch(_UNDER_WAY)):
                        continue
                    wait = wait or await waiting.raise_barriers(session, None)
                    left = (await waiting.outstanding(session, wait, fence, explain=False)).outstanding
                if await self._arbitrate():
                    wait = None
                elif not left:
                    return
        raise UnsettledError(str(left))
