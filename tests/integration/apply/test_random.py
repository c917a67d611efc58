"""Seeded random tables and transactions are synced through the real servers, and end equal on both ends."""

from contextlib import suppress
from random import Random

import pymysql
import pytest

from tests.integration.capture.test_values import LAX
from tests.integration.harness.columns import FAMILIES, KEYS
from tests.integration.link.test_link import window

pytestmark = pytest.mark.usefixtures("either_way")
KINDS = {kind: list(values) for family in FAMILIES.values() for kind, values in family.items()}
GENERATORS = {
    "DOUBLE": lambda random: f"{random.uniform(-1, 1):.17f}e{random.randint(-300, 300)}",
    "FLOAT": lambda random: f"{random.uniform(-1, 1):.9f}e{random.randint(-37, 37)}",
    "TIME(6)": lambda random: f"SEC_TO_TIME({random.uniform(-3e6, 3e6):.6f})",
    "TIME(3)": lambda random: f"SEC_TO_TIME({random.uniform(-9, 9):.3f})",
    "DATETIME(5)": lambda random: f"'0001-01-01' + INTERVAL {random.uniform(0, 3e11):.5f} SECOND",
    "DECIMAL(65,30)": lambda random: f"{random.randint(-(10**34), 10**34)}.{random.randint(0, 10**29):030}",
    "JSON": lambda random: f"JSON_ARRAY({random.random():.17f}e0, {random.random():.17f}e{random.randint(-30, 30)})",
    "BLOB": lambda random: f"x'{random.randbytes(random.randint(0, 40)).hex()}'",
}


class RandomTable:
    """A table with random column types and keys, which makes up random statements on itself."""

    def __init__(self, random, name, parent):
        self.random, self.name, self.parent = random, name, parent
        self.key_kind = random.choice(list(KEYS))
        self.kinds = [*random.sample(list(KINDS), random.randint(1, 8)), *random.sample(list(GENERATORS), 3)]

    def ddl(self):
        random = self.random
        parts = ["id INT NOT NULL", f"k {self.key_kind}", "slot INT", "up INT"]
        parts += [f"c{at} {kind}" for at, kind in enumerate(self.kinds)]
        if self.parent:
            action = random.choice(["CASCADE", "SET NULL", "RESTRICT"])
            parts += [f"FOREIGN KEY (up) REFERENCES {self.parent} (id) ON DELETE {action} ON UPDATE {action}"]
        key = "id" if self.name.endswith("0") else random.choice(["id", "k, id", "id, k"])
        parts += [f"PRIMARY KEY ({key}){random.choice(['', ', UNIQUE (slot)'])}"]
        return f"CREATE TABLE {self.name} ({', '.join(parts)})"

    def assignments(self):
        """Returns a random `column = value` for each column."""
        random = self.random
        chosen = [f"id = {random.randrange(30)}", f"k = {random.choice(KEYS[self.key_kind])}"]
        chosen += [f"slot = {random.randrange(60)}", f"up = {random.choice(['NULL', random.randrange(30)])}"]
        for at, kind in enumerate(self.kinds):
            generate = GENERATORS.get(kind) if random.random() < 0.8 else None
            chosen.append(f"c{at} = {generate(random) if generate else random.choice([*KINDS[kind], 'NULL'])}")
        return chosen

    def statement(self):
        random, values = self.random, self.assignments()
        where = random.choice([f"id = {random.randrange(30)}", f"id % 7 = {random.randrange(7)}"])
        return random.choices(
            [
                f"INSERT INTO {self.name} SET {', '.join(values)}",
                f"REPLACE INTO {self.name} SET {', '.join(values)}",
                f"UPDATE {self.name} SET {', '.join(random.sample(values, random.randint(1, 3)))} WHERE {where}",
                f"DELETE FROM {self.name} WHERE {where}",
            ],
            weights=[6, 1, 6, 1],
        )[0]


def write_at_random(world, random, tables):
    """Runs 60 random transactions on the source, and rolls some of them back."""
    with world.cursor(world.source) as cursor:
        cursor.execute(LAX.rstrip(";"))
        for _ in range(60):
            cursor.execute("BEGIN")
            for _ in range(random.choice([1, 1, 3, 30])):
                with suppress(pymysql.IntegrityError):
                    cursor.execute(world.named(random.choice(tables).statement()))
            cursor.execute("COMMIT" if random.random() < 0.9 else "ROLLBACK")


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 10))])
@pytest.mark.thorough(".*-[2-9]")
def test_random_tables_and_transactions_end_equal(world, seed):
    random = Random(seed)
    tables = [RandomTable(random, f"x_t{at}", "x_t0" if at in (1, 2) else None) for at in range(5)]
    for table in tables:
        world.create(table.ddl())
    world.publish(*(world.rule(table.name) for table in tables))
    for _ in range(3):
        write_at_random(world, random, tables)
        world.assert_equal(*(table.name for table in tables))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.thorough(".*-(?!4])")
def test_related_tables_end_equal_when_urgent_ones_overtake_the_others(world, seed):
    random = Random(seed)
    parents = {"x_t0": None, "x_t10": "x_t0", "x_t2": "x_t10", "x_t3": "x_t0"}
    tables = [RandomTable(random, name, parent) for name, parent in parents.items()]
    for table in tables:
        world.create(table.ddl())
    late = random.sample(list(parents), random.randint(1, 2))
    world.publish(
        *(world.rule(name, priority="low") for name in late),
        *(world.rule(name, priority="high", bypass_window=True) for name in parents if name not in late),
    )
    for _ in range(4):
        world.set_node("--transfer-window", window(3))
        write_at_random(world, random, tables)
        world.set_node("--transfer-window", "off")
        world.assert_equal(*parents)
