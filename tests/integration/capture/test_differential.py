"""After random DDL, DML and session settings, Hawser's target equals a native replica in the listed columns."""

import os
from itertools import count
from random import Random

import pymysql
import pytest

from tests.integration.harness.replica import REPLICA, await_replica, replica_of
from tests.integration.harness.world import eventually

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("either_way")]
SEEDS = range(int(os.environ.get("HAWSER_DIFFERENTIAL_SEEDS", "3")))
ROUNDS, STATEMENTS_PER_ROUND = 2, 25
# The value of every column that the rule does not list. It must never reach the target.
SECRET = 770077
LABELS = ["'open'", "'done'", "'it''s, late'", "'新'"]
LISTED = {
    "id": ["INT NOT NULL", "BIGINT NOT NULL", "INT UNSIGNED NOT NULL"],
    "word": [f"{kind} CHARSET {charset}" for kind in ("VARCHAR(9)", "VARCHAR(90)") for charset in ("gbk", "utf8mb4")],
    "amount": ["DECIMAL(9,2)", "DECIMAL(12,4)"],
    "state": [f"ENUM({','.join(LABELS[at:] + LABELS[:at])}) CHARSET utf8mb4" for at in range(len(LABELS))],
}
TARGET = (
    "CREATE TABLE x_t (id BIGINT PRIMARY KEY, word VARCHAR(90), amount DECIMAL(12,4),"
    f" state ENUM({','.join(LABELS)}), UNIQUE (id, word))"
)
UNLISTED = ["INT", "BIGINT UNSIGNED", "VARCHAR(9)", "TEXT CHARSET latin1", "DECIMAL(9,2)", "DOUBLE", "VARBINARY(9)"]
SETTINGS = [
    *(f"sql_mode = {mode}" for mode in ("DEFAULT", "'ANSI'", "''", "'NO_BACKSLASH_ESCAPES'")),
    *(f"foreign_key_checks = {value}" for value in (0, 1)),
    *(f"binlog_row_image = {value}" for value in ("FULL", "FULL", "MINIMAL", "NOBLOB")),
]


class Administrator:
    """Makes up random statements on x_t, and keeps track of the table's columns."""

    def __init__(self, seed):
        self._random, self._numbers = Random(seed), count()
        self.listed = {name: name for name in LISTED}
        """The name that each listed column has now."""
        self._types = {name: types[0] for name, types in LISTED.items()}

    @property
    def create(self):
        return f"CREATE TABLE x_t ({', '.join(map(' '.join, self._types.items()))}, PRIMARY KEY (id))"

    def _unlisted(self):
        return [name for name in self._types if name not in self.listed.values()]

    def _new_name(self):
        return self._random.choice(["c{}", "列{}", "a b{}", "drop{}"]).format(next(self._numbers))

    def _place(self, *excluded):
        """Returns a random position for a column in an ALTER, relative to any column except those named."""
        others = [f"AFTER `{name}`" for name in self._types if name not in excluded]
        return self._random.choice(["", "FIRST", *others])

    def _values(self):
        random = self._random
        chosen = {
            "id": random.randrange(30),
            "word": random.choice(["'a'", "'主机'", "NULL", "''"]),
            "amount": random.choice(["0", "-1.25", "99.5", "NULL"]),
            "state": random.choice([*LABELS, "'misspelt'"]),
        }
        return {self.listed[name]: value for name, value in chosen.items()} | dict.fromkeys(self._unlisted(), SECRET)

    def write(self):
        values, key = self._values(), f"`{self.listed['id']}`"
        assignments = [f"`{name}` = {value}" for name, value in values.items()]
        return self._random.choice(
            [
                *[f"REPLACE INTO x_t SET {', '.join(assignments)}"] * 3,
                f"UPDATE x_t SET {self._random.choice(assignments)} WHERE {key} = {self._random.randrange(30)}",
                f"UPDATE x_t SET {self._random.choice(assignments[1:])} WHERE {key} MOD 3 = 0",
                f"DELETE FROM x_t WHERE {key} = {self._random.randrange(30)}",
            ]
        )

    def alter(self):
        """Returns an ALTER of up to three clauses, each on another column, and a function to call if it succeeds."""
        random, types, listed, clauses = self._random, dict(self._types), dict(self.listed), []
        chosen = random.sample(list(types), random.randint(1, 3))
        for name in chosen:
            role = next((role for role, now in listed.items() if now == name), None)
            new, kind = self._new_name(), random.choice(LISTED.get(role, UNLISTED))
            action = random.choice(["add", "modify", "change", "rename", "add" if role else "drop"])
            if action == "add":
                types[new] = random.choice(UNLISTED)
                clauses.append(f"ADD `{new}` {types[new]} {self._place(*chosen)}")
            elif action == "modify":
                types[name] = kind
                clauses.append(f"MODIFY `{name}` {kind} {self._place(*chosen)}")
            elif action == "drop":
                del types[name]
                clauses.append(f"DROP `{name}`")
            else:
                types[new] = types.pop(name)
                listed |= {role: new} if role else {}
                change = f"CHANGE `{name}` `{new}` {types[new]} {self._place(*chosen)}"
                clauses.append(change if action == "change" else f"RENAME COLUMN `{name}` TO `{new}`")

        def done():
            self._types, self.listed = types, listed

        return f"ALTER TABLE x_t {', '.join(clauses)}", done

    def next_statement(self):
        """Returns a random statement, and a function to call if it succeeds."""
        random = self._random
        rebuilds = ["PARTITION BY KEY () PARTITIONS 2", "REMOVE PARTITIONING", "FORCE", "TRUNCATE PARTITION p0"]
        kind = random.choices(["write", "alter", "set", "rebuild", "truncate"], [60, 18, 15, 6, 1])[0]
        if kind == "alter":
            return self.alter()
        sql = {
            "write": self.write(),
            "set": f"SET {random.choice(SETTINGS)}",
            "rebuild": f"ALTER TABLE x_t {random.choice(rebuilds)}",
            "truncate": "TRUNCATE x_t",
        }
        return sql[kind], lambda: None


def run_round(world, administrator):
    """Runs one round of random statements on the source, and returns those that MySQL accepted."""
    played = []
    with world.cursor(world.source, "root") as cursor:
        while len(played) < STATEMENTS_PER_ROUND:
            sql, done = administrator.next_statement()
            try:
                cursor.execute(world.named(sql))
            except pymysql.MySQLError:
                continue
            done()
            played.append(sql)
    return played


def rows(world, site, names):
    key, word, amount, state = (f"`{name}`" for name in names)
    return world.sql(site, f"SELECT {key}, {word}, {amount}, CONCAT({state}) FROM x_t ORDER BY 1")


def has_healed_or_stopped(world):
    """Returns whether the rule has healed or halted. Call it once the shore knows of a TRUNCATE."""
    comparing = any(load["purpose"] == "verify" and load["cause"] for load in world.loads())
    return not comparing and (world.alerts("rule_halted", "x_t") or not world.loads())


def run_seed(world, seed):
    """Runs one seed's rounds, and compares the target with the replica after each."""
    administrator = Administrator(seed)
    world.create(administrator.create, TARGET)
    world.create("CREATE TABLE x_other (id INT PRIMARY KEY)")
    world.publish(world.rule(), world.rule("x_other"))
    for number in range(ROUNDS):
        played = run_round(world, administrator)
        world.write(f"INSERT INTO x_other VALUES ({number})")
        eventually(lambda number=number: len(world.results(rule="x_other")) > number)
        if any("TRUNCATE" in sql for sql in played):
            eventually(lambda: has_healed_or_stopped(world))
        if alerts := world.alerts("rule_halted", "x_t"):
            assert "truncated" in alerts[0]["message"]
            world.verify("--repair", "--allow-deletes")
        world.wait()
        await_replica(world, world.source)
        arrived = rows(world, world.target, LISTED)
        assert arrived == rows(world, REPLICA, administrator.listed.values()), (seed, played)
        assert (world.rejections(), world.conflicts()) == ({}, []), (seed, played)
        assert str(SECRET) not in str([arrived, [event["key"] for event in world.events()]])
    for rule in ("x_t", "x_other"):
        world.hawser("rules", "retire", rule)


@pytest.mark.thorough("down")
def test_the_target_equals_a_native_replica(world):
    prefix = world.prefix
    with replica_of(world, world.source):
        for seed in SEEDS:
            world.prefix = f"{prefix}{seed}_"
            run_seed(world, seed)
    world.prefix = prefix
