"""A test's handle on a sandbox. It acts as a user does: through SQL, `hawser` and `hawser-ship`.

Tests share the sandbox's databases. So in SQL, rules and command arguments, `x_` stands for a prefix that no other test
has. Most tests have one table, `x_t`, and one rule of the same name, and the methods default to those.
"""

import itertools
import json
import re
import secrets
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from graphlib import TopologicalSorter

import pymysql
import pytest
import yaml
from click.testing import CliRunner
from pymysql.constants import ER

from hawser.cli.main import main
from hawser.core.link.node_config import NodeSettings
from hawser.sandbox.install import connect_mysql
from ship_agent.commands import main as ship_main
from tests.integration.harness.internals import Internals

SHIP, OTHER_SHIP, SHORE = "ship-1", "ship-2", "shore"
DIFFERENCE_KINDS = ("missing", "extra", "different")
# The settings of a two-way rule whose conflicts all go to a person.
BOTH = {"direction": "both", "conflict": "manual", "initial_load": "none"}
both_ways = pytest.mark.usefixtures("either_way")
# Tables outlive their tests, so each test takes a new number. A random start keeps runs on a kept sandbox apart.
PREFIX_NUMBERS = itertools.count(secrets.randbelow(0xF00000))
PUBLISHED_RULES = """
SELECT rule, definition->'follows'->>'rule' FROM published JOIN rule_versions USING (rule, version)
WHERE starts_with(rule, $1)"""


def eventually(probe, seconds=90):
    """Calls `probe` until it returns a true value, and returns that value. The time limit only ends a broken test."""
    started = probed_at = time.monotonic()
    while not (answer := probe()):
        now = time.monotonic()
        assert now - started < seconds, "the condition never came true"
        # The probes must not take the processors from the work that they wait for.
        time.sleep(min(0.5, 0.05 + (now - started) / 50 + 3 * (now - probed_at)))
        probed_at = time.monotonic()
    return answer


class World:
    """One test's view of a sandbox: its tables, rules and commands, and the faults that it can cause."""

    def __init__(self, fleet, folder):
        self.fleet, self.layout, self.folder = fleet, fleet.layout, folder
        self.inside = Internals(self.layout, SHIP)
        self.prefix = f"t{next(PREFIX_NUMBERS):06x}_"
        self.env = {"HAWSER_SANDBOX": str(self.layout.folder), "HAWSER_URL": None, "HAWSER_TOKEN": None}
        self._interleaved = set()
        self.set_direction("up")

    def set_direction(self, direction):
        """Sets the direction of new rules, and so which site is `source` (for `write`) and `target` (for `read`)."""
        self.direction = direction
        self.source, self.target = (SHORE, SHIP) if direction == "down" else (SHIP, SHORE)

    def named(self, text):
        """Returns the text with this test's prefix in place of each `x_`."""
        return re.sub(r"(?<![\w/])x_", self.prefix, text)

    def _invoke(self, command, arguments, status, env=None):
        variables = self.env | (env or {})
        result = CliRunner().invoke(
            command, [self.named(str(a)) for a in arguments], env=variables, catch_exceptions=False
        )
        assert status in (result.exit_code, None), result.output
        return result

    def hawser(self, *arguments, status=0, env=None):
        """Runs `hawser`, asserts its exit status (None accepts any), and returns its output."""
        return self._invoke(main, arguments, status, env).output

    def json(self, *arguments, status=0):
        """Runs `hawser` with `--json`, and returns the parsed output."""
        return json.loads(self._invoke(main, (*arguments, "--json"), status).stdout or "null")

    def ship(self, *arguments, config=None, status=0):
        """Runs `hawser-ship`, on the first ship unless `config` names another, and returns its output."""
        return self._invoke(ship_main, (*arguments, "--config", config or self.layout.config(SHIP)), status).output

    def ship_status(self):
        return json.loads(self.ship("status", "--json"))

    @contextmanager
    def cursor(self, site, user="app"):
        """Yields a cursor on a new connection to the site's MySQL. It does not replace `x_`: use `named`."""
        with connect_mysql(self.layout, site, user) as connection, connection.cursor() as cursor:
            yield cursor

    def sql(self, site, sql, arguments=None, user="app"):
        """Runs statements on a site, in a connection of their own, and returns the rows of the last one."""
        with self.cursor(site, user) as cursor:
            cursor.execute(self.named(sql), arguments)
            rows = cursor.fetchall()
            while cursor.nextset():
                rows = cursor.fetchall()
            return list(rows)

    def try_commit(self, site, sql):
        """Runs one transaction, and returns False if MySQL rolled it back in a deadlock, as it may for any writer."""
        try:
            self.sql(site, sql)
        except pymysql.OperationalError as error:
            if error.args[0] != ER.LOCK_DEADLOCK:
                raise
            return False
        return True

    def write(self, sql, arguments=None):
        """Runs SQL on the source."""
        return self.sql(self.source, sql, arguments)

    def read(self, sql):
        """Runs SQL on the target. The SQL may also write."""
        return self.sql(self.target, sql)

    def create(self, ddl, on_target=None):
        """Runs DDL on the source and on the target. `on_target` replaces it on the target."""
        self.sql(self.source, ddl)
        self.sql(self.target, on_target or ddl)

    def columns(self, table):
        """Returns the name and the type of each of the table's columns on the source."""
        return self.sql(
            self.source,
            "SELECT column_name, CONVERT(data_type USING utf8mb4) FROM information_schema.columns"
            " WHERE table_schema = 'fleet' AND table_name = %s ORDER BY ordinal_position",
            [self.named(table)],
        )

    def rule(self, table="x_t", /, **settings):
        """Returns a rule for a table: by default with every column, on the first ship, and with no initial load.

        A setting of None is left out of the rule, so that Hawser's own default applies.
        """
        rule = {"name": table, "table": f"fleet.{table}", "direction": self.direction, "priority": "normal"}
        rule |= {"nodes": [SHIP], "columns": [name for name, _ in self.columns(table)]} | settings
        rule.setdefault("initial_load", "none")
        return {key: value for key, value in rule.items() if value is not None}

    def rule_file(self, *rules):
        """Writes the rules to a rule file, and returns its path."""
        path = self.folder / "rules.yaml"
        path.write_text(
            self.named(yaml.safe_dump({"rules": list(rules)}, allow_unicode=True, sort_keys=False)), "utf-8"
        )
        return path

    def publish(self, *rules, status=0):
        """Stores and publishes the rules, waits for the nodes, and returns the command's output."""
        return self.hawser("rules", "apply", self.rule_file(*rules), "--publish", "--wait", status=status)

    def interleave(self, *sites):
        """Runs the SQL of `hawser nodes keys` on these sites, by default on all. Returns their offsets, by site."""
        offsets = {}
        for site in sites or (SHORE, *self.layout.ships):
            self._interleaved.add(site)
            self.sql(site, self.hawser("nodes", "keys", site), user="root")
            offsets[site] = self.json("nodes", "keys", site)["offset"]
        return offsets

    def sync(self, ddl, on_target=None, **settings):
        """Creates the table `x_t` on both ends, and publishes a rule for it."""
        self.create(ddl, on_target)
        return self.publish(self.rule(**settings))

    def sync_fleet(self, ddl, **settings):
        """Creates the table `x_t` on the shore and on both ships, and publishes a rule for both ships."""
        self.sql(OTHER_SHIP, ddl)
        return self.sync(ddl, nodes=[SHIP, OTHER_SHIP], **settings)

    def load(self, ddl, rows, on_target=None, **settings):
        """Creates `x_t` on both ends, runs the SQL `rows` on the source, and publishes a rule with an initial load."""
        self.create(ddl, on_target)
        self.write(rows)
        return self.publish(self.rule(**{"initial_load": None} | settings))

    def loads(self, *filters, rule="x_t"):
        """Returns the rule's loads. With `--all`, it returns its other snapshots too."""
        return self.json("loads", "list", "--rule", rule, *filters)

    def verify(self, *options, rule="x_t", node=SHIP, status=0):
        """Runs `hawser verify`, and returns the keys that differed, by kind of difference."""
        report = self.json("verify", rule, "--node", node, *options, "--timeout", 120, status=status)
        keys = {
            kind: sorted(entry["key"] for entry in report["keys"] if entry["kind"] == kind) for kind in DIFFERENCE_KINDS
        }
        assert [report[kind] for kind in DIFFERENCE_KINDS] == [len(keys[kind]) for kind in DIFFERENCE_KINDS]
        return {kind: listed for kind, listed in keys.items() if listed}

    def set_node(self, *options, node=SHIP):
        """Changes the node's settings, and waits until the ship has them."""
        return self.json("nodes", "set", node, *options, "--wait")

    def ship_flow(self, rule="x_t"):
        """Returns the rule's status in the current direction, as the ship reports it."""
        wanted = self.named(rule), self.direction
        return next(flow for flow in self.ship_status()["flows"] if (flow["rule"], flow["direction"]) == wanted)

    def sent(self):
        """Returns how many bytes have crossed the first ship's link from the source to the target."""
        link = self.fleet.link(SHIP)
        return link.bytes_up if self.direction == "up" else link.bytes_down

    def count(self, table="x_t"):
        """Returns the number of rows in the target's table."""
        return self.read(f"SELECT COUNT(*) FROM {table}")[0][0]

    @contextmanager
    def paused(self):
        """Pauses the first ship's transfer for the block."""
        self.hawser("nodes", "pause", SHIP, "--wait")
        yield
        self.hawser("nodes", "resume", SHIP)

    def link_bytes(self, ship=SHIP):
        """Returns how many bytes have crossed the ship's link, in both directions."""
        link = self.fleet.link(ship)
        return link.bytes_up + link.bytes_down

    @contextmanager
    def writing(self, site, statements):
        """Runs the statements in a thread during the block, and yields a function that returns how many have run."""
        done, stop = [], threading.Event()

        def run():
            with self.cursor(site) as cursor:
                for statement in statements:
                    # The writer slows down. Otherwise a busy machine would get more writes the longer it took.
                    if stop.wait(min(0.05, 0.01 + len(done) / 5000)):
                        return
                    with suppress(pymysql.IntegrityError):
                        done.append(cursor.execute(self.named(statement)))

        with ThreadPoolExecutor(1) as pool:
            writer = pool.submit(run)
            try:
                yield lambda: len(done)
            finally:
                stop.set()
            writer.result()

    def wait(self):
        """Runs `hawser wait`, which returns once the work that is pending now has been finished."""
        self.hawser("wait", "--timeout", 120)

    def await_healthy_shore(self):
        """Waits until the shore streams again after an outage, so that the next test finds no flow blocked."""
        self.wait()
        eventually(lambda: self.inside.postgres("SELECT state FROM shore") == [("streaming",)])

    def events(self, *filters, rule="x_t"):
        return self.json("events", "list", "--rule", rule, *filters)

    def rejections(self, rule="x_t"):
        """Returns the reason of each rejected change in the current direction, by key."""
        result = "COMMAND_REJECTED" if self.direction == "down" else "REJECTED"
        return {event["key"]: event["reason"] for event in self.events("--result", result, rule=rule)}

    def results(self, *filters, rule="x_t"):
        """Returns the key and the result of each of the rule's events, except those that were only forwarded."""
        events = self.events(*filters, rule=rule)
        return [(event["key"], event["result"]) for event in events if event["result"] != "FORWARDED"]

    def conflicts(self, *filters, rule="x_t"):
        return self.json("conflicts", "list", "--rule", rule, *filters)

    def resolve(self, conflict, *options, status=0):
        return self.hawser("conflicts", "resolve", conflict["id"], *options, "--reason", "Looked at.", status=status)

    def alerts(self, kind, rule=None):
        """Returns the active alerts of one kind."""
        alerts = self.json("alerts", "list", *(["--rule", rule] if rule else []))
        return [alert for alert in alerts if alert["kind"] == kind and alert["active"]]

    def add_user(self, name, *roles):
        """Adds a user with these roles, and returns the user's token."""
        return self.json("users", "add", name, *(f"--role={role}" for role in roles))["token"]

    def audit(self, rule="x_t"):
        """Returns the actor and the action of each audit entry about the rule."""
        return [(entry["actor"], entry["action"]) for entry in self.json("audit", "list", "--rule", rule)]

    @contextmanager
    def offline(self, *ships):
        """Cuts the links of these ships, by default of the first ship, for the block."""
        for ship in ships or [SHIP]:
            self.fleet.link(ship, up=False)
        yield
        for ship in ships or [SHIP]:
            self.fleet.link(ship, up=True)

    @contextmanager
    def racing_write(self, site, write, event="INSERT ON x_t", when="@hawser_applying", until=None):
        """Forces a race: the application runs `write` just before Hawser's next insert on the site.

        The block must cause that insert. A trigger holds Hawser there until `write` has committed, and then until
        `until` returns true, if it is given. `event` and `when` choose another point than the insert.
        """
        pause = f"IF {when} THEN DO GET_LOCK('x_gate', 60), RELEASE_LOCK('x_gate'); END IF"
        trigger = "hawser.x_pause" if "hawser." in event else "x_pause"
        self.sql(site, f"CREATE TRIGGER {trigger} BEFORE {event} FOR EACH ROW {pause}", user="root")
        try:
            with self.cursor(site) as gate:
                gate.execute(self.named("DO GET_LOCK('x_gate', 0)"))
                yield
                waiting = "SELECT 1 FROM information_schema.processlist WHERE state = 'User lock'"
                eventually(lambda: self.sql(site, waiting, user="root"))
                self.sql(site, write)
                if until:
                    eventually(until)
            self.wait()
        finally:
            self.sql(site, f"DROP TRIGGER {trigger}", user="root")

    @contextmanager
    def unenrolled(self, ship):
        """Leaves the ship with no client and no state for the block, and then enrols it."""
        self.fleet.kill(f"{ship}/client")
        for file in (self.layout.folder / ship / "client").glob("state.sqlite*"):
            file.unlink()
        self.hawser("nodes", "revoke", ship)
        try:
            yield
        finally:
            self.ship("enroll", self.json("nodes", "add", ship)["code"], config=self.layout.config(ship))
            self.fleet.start(f"{ship}/client")

    @contextmanager
    def shore_settings(self, line, *roles):
        """Runs the shore's roles with an added line of settings for the block. Restarts them before and after."""
        config = self.layout.config(SHORE)
        settings = config.read_text()

        def restart(text):
            config.write_text(text)
            for role in roles:
                self.stop(role)
                self.fleet.start(role)

        try:
            restart(f"{settings}{line}\n")
            yield
        finally:
            restart(settings)

    def stop(self, name):
        """Stops a process cleanly, for a test that is not about a crash.

        Temporal takes ten seconds to notice that a worker was killed.
        """
        self.fleet.process(name).stop(signal.SIGTERM)

    @contextmanager
    def without(self, name):
        """Stops a process cleanly for the block, and then starts it again."""
        self.stop(name)
        yield
        self.fleet.start(name)

    def node(self, node=SHIP):
        """Returns the node's status, as the shore reports it."""
        return self.json("status", "--node", node)["nodes"][0]

    def flow(self, rule="x_t", node=SHIP, direction=None):
        """Returns the status of one rule on one node in one direction, as the shore reports it."""
        flows, wanted = self.json("status", "--node", node)["flows"], (self.named(rule), direction or self.direction)
        return next(flow for flow in flows if (flow["rule"], flow["direction"]) == wanted)

    def dump(self, site, table="x_t"):
        """Returns the table's rows, sorted, with each value as the bytes that MySQL holds."""
        parts = []
        for name, kind in self.columns(table):
            quoted = "`" + name.replace("`", "``") + "`"
            exact = {"float": "CAST({} AS DOUBLE)", "enum": "{} + 0", "set": "CAST({} AS UNSIGNED)"}.get(kind, "{}")
            parts.append(f"CAST({exact.format(quoted)} AS BINARY)")
        rows = self.sql(site, f"SET time_zone = '+00:00'; SELECT {', '.join(parts)} FROM `{table.replace('`', '``')}`")
        return sorted(rows, key=repr)

    def assert_equal(self, *tables, rule=None):
        """Waits for sync, and asserts that the tables are equal on both ends, with no rejection and no conflict."""
        self.wait()
        for table in tables or ["x_t"]:
            assert (self.rejections(rule or table), self.conflicts(rule=rule or table)) == ({}, [])
            source, target = self.dump(self.source, table), self.dump(self.target, table)
            assert len(target) == len(source)
            names = self.columns(table)
            pairs = (cells for rows in zip(source, target, strict=True) for cells in zip(names, *rows, strict=True))
            assert [(name, sent, arrived) for name, sent, arrived in pairs if sent != arrived][:5] == []

    def count_effects(self, site=None):
        """Adds triggers to the site's `x_t`, by default the target's, that record each row operation by Hawser."""
        site = site or self.target
        self.sql(site, "CREATE TABLE x_effects (n INT AUTO_INCREMENT PRIMARY KEY, what CHAR(6), id INT)")
        for what, row in (("insert", "NEW"), ("update", "NEW"), ("delete", "OLD")):
            note = f"IF @hawser_applying THEN INSERT INTO x_effects (what, id) VALUES ('{what}', {row}.id); END IF"
            self.sql(site, f"CREATE TRIGGER x_{what} AFTER {what} ON x_t FOR EACH ROW {note}")

    def effects(self, site=None):
        """Returns the operation and the row's id of each write that `count_effects` has recorded, in order."""
        return self.sql(site or self.target, "SELECT what, id FROM x_effects ORDER BY n")

    def fill(self, table, values, count, site=None):
        """Inserts `count` rows in one transaction, by default on the source. In `values`, `n` counts from 0."""
        numbers = f"WITH RECURSIVE numbers (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count - 1})"
        self.sql(
            site or self.source,
            f"SET cte_max_recursion_depth = {count}; INSERT INTO {table} {numbers} SELECT {values} FROM numbers",
        )

    def restore(self):
        """Prepares the sandbox for the next test: resets its processes, links and settings, and retires the rules."""
        if stopped := [name for name, pid in self.fleet.pids().items() if pid is None]:
            # pytest shows this output if the test failed. One of these processes may have ended by itself.
            for name in stopped:
                print(
                    f"The end of the log of {name}:", self.fleet.process(name).log.read_text("utf-8", "replace")[-6000:]
                )
            self.fleet.up()
        for ship in self.layout.ships:
            self.fleet.link(ship, up=True, rate=None, rtt=0)
        node = self.node()
        if node["settings"] != NodeSettings().model_dump(mode="json"):
            self.hawser("nodes", "rollback", SHIP, "--to", 0, "--wait")
        if node["paused"]:
            self.hawser("nodes", "resume", SHIP)
        parents = dict(self.inside.postgres(PUBLISHED_RULES, self.prefix))
        for rule in reversed(list(TopologicalSorter({name: [parents[name]] for name in parents}).static_order())):
            if rule:
                self.hawser("rules", "retire", rule)
        for site in self._interleaved:
            self.sql(site, "SET PERSIST auto_increment_increment = 1, auto_increment_offset = 1", user="root")
