"""A test's handle on the shared sandbox: it acts as a user does, through SQL and the two commands."""

import itertools
import json
import re
import secrets
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pymysql
import pytest
import yaml
from click.testing import CliRunner
from pymysql.constants import ER

from hawser.cli.main import main
from hawser.core.link.node_config import NodeSettings
from hawser.sandbox.install import connect_mysql
from ship_agent.commands import main as ship_main
from tests.integration.harness.internals import Insides

SHIP, OTHER_SHIP, SHORE = "ship-1", "ship-2", "shore"
KINDS = ("missing", "extra", "different")
BOTH = {"direction": "both", "conflict": "manual", "initial_load": "none"}
both_ways = pytest.mark.usefixtures("either_way")
# Tables outlive their tests, so a run counts its prefixes. A random start keeps runs on a kept sandbox apart.
PREFIX_NUMBERS = itertools.count(secrets.randbelow(0xF00000))


def eventually(probe, seconds=90):
    """The first true answer. The limit is only there so that a broken test ends."""
    started = probed_at = time.monotonic()
    while not (answer := probe()):
        now = time.monotonic()
        assert now - started < seconds, "the condition never came true"
        # The probes must not take the processors from the work that they wait for.
        time.sleep(min(0.5, 0.05 + (now - started) / 50 + 3 * (now - probed_at)))
        probed_at = time.monotonic()
    return answer


class World:
    def __init__(self, fleet, folder):
        self.fleet, self.layout, self.folder = fleet, fleet.layout, folder
        self.inside = Insides(self.layout, SHIP)
        # In SQL and rules, `x_` stands for a prefix that no other test has.
        self.prefix = f"t{next(PREFIX_NUMBERS):06x}_"
        self.env = {"HAWSER_SANDBOX": str(self.layout.folder), "HAWSER_URL": None, "HAWSER_TOKEN": None}
        self.go("up")

    def go(self, direction):
        """Which end `write` and `read` mean, and which way rules go."""
        self.direction = direction
        self.source, self.target = (SHORE, SHIP) if direction == "down" else (SHIP, SHORE)

    def named(self, text):
        return re.sub(r"(?<![\w/])x_", self.prefix, text)

    def _invoke(self, command, arguments, status, env=None):
        variables = self.env | (env or {})
        result = CliRunner().invoke(
            command, [self.named(str(a)) for a in arguments], env=variables, catch_exceptions=False
        )
        assert status in (result.exit_code, None), result.output
        return result

    def hawser(self, *arguments, status=0, env=None):
        return self._invoke(main, arguments, status, env).output

    def json(self, *arguments, status=0):
        return json.loads(self._invoke(main, (*arguments, "--json"), status).stdout or "null")

    def ship(self, *arguments, config=None, status=0):
        return self._invoke(ship_main, (*arguments, "--config", config or self.layout.config(SHIP)), status).output

    def ship_status(self):
        return json.loads(self.ship("status", "--json"))

    @contextmanager
    def cursor(self, site, user="app"):
        with connect_mysql(self.layout, site, user) as connection, connection.cursor() as cursor:
            yield cursor

    def sql(self, site, sql, arguments=None, user="app"):
        """Runs statements in a connection of their own, and gives the last one's rows."""
        with self.cursor(site, user) as cursor:
            cursor.execute(self.named(sql), arguments)
            rows = cursor.fetchall()
            while cursor.nextset():
                rows = cursor.fetchall()
            return list(rows)

    def commits(self, site, sql):
        """For one transaction. MySQL may roll it back as the victim of a deadlock, as between any two writers."""
        try:
            self.sql(site, sql)
        except pymysql.OperationalError as error:
            if error.args[0] != ER.LOCK_DEADLOCK:
                raise
            return False
        return True

    def write(self, sql, arguments=None):
        return self.sql(self.source, sql, arguments)

    def read(self, sql):
        return self.sql(self.target, sql)

    def create(self, ddl, on_target=None):
        self.sql(self.source, ddl)
        self.sql(self.target, on_target or ddl)

    def columns(self, table):
        return self.sql(
            self.source,
            "SELECT column_name, CONVERT(data_type USING utf8mb4) FROM information_schema.columns"
            " WHERE table_schema = 'fleet' AND table_name = %s ORDER BY ordinal_position",
            [self.named(table)],
        )

    def rule(self, table="x_t", /, **settings):
        """Every column, on one ship and with no load, unless the settings say otherwise."""
        rule = {"name": table, "table": f"fleet.{table}", "direction": self.direction, "priority": "normal"}
        rule |= {"nodes": [SHIP], "columns": [name for name, _ in self.columns(table)]} | settings
        rule.setdefault("initial_load", "none")
        return {key: value for key, value in rule.items() if value is not None}

    def rule_file(self, *rules):
        path = self.folder / "rules.yaml"
        path.write_text(
            self.named(yaml.safe_dump({"rules": list(rules)}, allow_unicode=True, sort_keys=False)), "utf-8"
        )
        return path

    def publish(self, *rules, status=0):
        return self.hawser("rules", "apply", self.rule_file(*rules), "--publish", "--wait", status=status)

    def sync(self, ddl, on_target=None, **settings):
        """One table `x_t`, with its rule."""
        self.create(ddl, on_target)
        return self.publish(self.rule(**settings))

    def sync_fleet(self, ddl, **settings):
        """The same, on both ships."""
        self.sql(OTHER_SHIP, ddl)
        return self.sync(ddl, nodes=[SHIP, OTHER_SHIP], **settings)

    def load(self, ddl, rows, on_target=None, **settings):
        """The same as `sync`, but the source first runs `rows`, and those are loaded."""
        self.create(ddl, on_target)
        self.write(rows)
        return self.publish(self.rule(**{"initial_load": None} | settings))

    def loads(self, *filters, rule="x_t"):
        return self.json("loads", "list", "--rule", rule, *filters)

    def verify(self, *options, rule="x_t", node=SHIP, status=0):
        """The keys that differed, by kind."""
        found = self.json("verify", rule, "--node", node, *options, "--timeout", 120, status=status)
        keys = {kind: sorted(each["key"] for each in found["keys"] if each["kind"] == kind) for kind in KINDS}
        assert [found[kind] for kind in KINDS] == [len(keys[kind]) for kind in KINDS]
        return {kind: each for kind, each in keys.items() if each}

    def set_node(self, *options, node=SHIP):
        return self.json("nodes", "set", node, *options, "--wait")

    def ship_flow(self, rule="x_t"):
        wanted = self.named(rule), self.direction
        return next(flow for flow in self.ship_status()["flows"] if (flow["rule"], flow["direction"]) == wanted)

    def sent(self):
        """The bytes that have crossed the link from the source."""
        link = self.fleet.link(SHIP)
        return link.bytes_up if self.direction == "up" else link.bytes_down

    def count(self, table="x_t"):
        return self.read(f"SELECT COUNT(*) FROM {table}")[0][0]

    @contextmanager
    def paused(self):
        self.hawser("nodes", "pause", SHIP, "--wait")
        yield
        self.hawser("nodes", "resume", SHIP)

    def link_bytes(self, ship=SHIP):
        link = self.fleet.link(ship)
        return link.bytes_up + link.bytes_down

    @contextmanager
    def writing(self, site, statements):
        """The application keeps running statements meanwhile. Gives a probe for how many it has."""
        done, stop = [], threading.Event()

        def run():
            with self.cursor(site) as cursor:
                for statement in statements:
                    # It slows down, or a busy machine would get more writes the longer it took over them.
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
        self.hawser("wait", "--timeout", 120)

    def await_healthy_shore(self):
        """After an outage, so that the next test does not find its flows blocked."""
        self.wait()
        eventually(lambda: self.inside.postgres("SELECT state FROM shore") == [("streaming",)])

    def events(self, *filters, rule="x_t"):
        return self.json("events", "list", "--rule", rule, *filters)

    def rejections(self, rule="x_t"):
        result = "COMMAND_REJECTED" if self.direction == "down" else "REJECTED"
        return {event["key"]: event["reason"] for event in self.events("--result", result, rule=rule)}

    def results(self, *filters, rule="x_t"):
        """Of the changes and commands that have reached their target."""
        events = self.events(*filters, rule=rule)
        return [(event["key"], event["result"]) for event in events if event["result"] != "FORWARDED"]

    def conflicts(self, *filters, rule="x_t"):
        return self.json("conflicts", "list", "--rule", rule, *filters)

    def resolve(self, conflict, *options, status=0):
        return self.hawser("conflicts", "resolve", conflict["id"], *options, "--reason", "Looked at.", status=status)

    def alerts(self, kind, rule=None):
        found = self.json("alerts", "list", *(["--rule", rule] if rule else []))
        return [alert for alert in found if alert["kind"] == kind and alert["active"]]

    def person(self, name, *roles):
        """Their token."""
        return self.json("users", "add", name, *(f"--role={role}" for role in roles))["token"]

    def audit(self, rule="x_t"):
        return [(entry["actor"], entry["action"]) for entry in self.json("audit", "list", "--rule", rule)]

    @contextmanager
    def offline(self, *ships):
        for ship in ships or [SHIP]:
            self.fleet.link(ship, up=False)
        yield
        for ship in ships or [SHIP]:
            self.fleet.link(ship, up=True)

    @contextmanager
    def overtaking(self, site, write, event="INSERT ON x_t", when="@hawser_applying", until=None):
        """The application makes this write just before Hawser's next insert on that site, or another `event`.

        Hawser goes on at once, or when `until` holds.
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
        """Meanwhile the ship has no client and no state. Then it enrols."""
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
        """For a test that is not about a crash. Temporal takes ten seconds to miss a worker that was killed."""
        self.fleet.process(name).stop(signal.SIGTERM)

    @contextmanager
    def without(self, name):
        self.stop(name)
        yield
        self.fleet.start(name)

    def node(self, node=SHIP):
        return self.json("status", "--node", node)["nodes"][0]

    def flow(self, rule="x_t", node=SHIP, direction=None):
        flows, wanted = self.json("status", "--node", node)["flows"], (self.named(rule), direction or self.direction)
        return next(flow for flow in flows if (flow["rule"], flow["direction"]) == wanted)

    def dump(self, site, table="x_t"):
        """Every value as the bytes that MySQL holds."""
        parts = []
        for name, kind in self.columns(table):
            quoted = "`" + name.replace("`", "``") + "`"
            exact = {"float": "CAST({} AS DOUBLE)", "enum": "{} + 0", "set": "CAST({} AS UNSIGNED)"}.get(kind, "{}")
            parts.append(f"CAST({exact.format(quoted)} AS BINARY)")
        rows = self.sql(site, f"SET time_zone = '+00:00'; SELECT {', '.join(parts)} FROM `{table.replace('`', '``')}`")
        return sorted(rows, key=repr)

    def assert_equal(self, *tables, rule=None):
        self.wait()
        for table in tables or ["x_t"]:
            assert (self.rejections(rule or table), self.conflicts(rule=rule or table)) == ({}, [])
            source, target = self.dump(self.source, table), self.dump(self.target, table)
            assert len(target) == len(source)
            names = self.columns(table)
            pairs = (cells for rows in zip(source, target, strict=True) for cells in zip(names, *rows, strict=True))
            assert [(name, sent, arrived) for name, sent, arrived in pairs if sent != arrived][:5] == []

    def count_effects(self, site=None):
        """Triggers on the target's x_t note in x_effects each row operation of Hawser's."""
        site = site or self.target
        self.sql(site, "CREATE TABLE x_effects (n INT AUTO_INCREMENT PRIMARY KEY, what CHAR(6), id INT)")
        for what, row in (("insert", "NEW"), ("update", "NEW"), ("delete", "OLD")):
            note = f"IF @hawser_applying THEN INSERT INTO x_effects (what, id) VALUES ('{what}', {row}.id); END IF"
            self.sql(site, f"CREATE TRIGGER x_{what} AFTER {what} ON x_t FOR EACH ROW {note}")

    def effects(self, site=None):
        return self.sql(site or self.target, "SELECT what, id FROM x_effects ORDER BY n")

    def fill(self, table, values, count, site=None):
        """One transaction of many rows on the source. `n` counts from 0."""
        numbers = f"WITH RECURSIVE numbers (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count - 1})"
        self.sql(
            site or self.source,
            f"SET cte_max_recursion_depth = {count}; INSERT INTO {table} {numbers} SELECT {values} FROM numbers",
        )

    def restore(self):
        """Leaves the sandbox as the next test expects it."""
        if stopped := [name for name, pid in self.fleet.pids().items() if pid is None]:
            # A test that fails shows this, and one of them may have ended by itself.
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
        for (rule,) in self.inside.postgres("SELECT rule FROM published WHERE starts_with(rule, $1)", self.prefix):
            self.hawser("rules", "retire", rule)
