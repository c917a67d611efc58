"""A foreign key error names the constraint and the key, although MySQL tells Hawser's account neither."""

import secrets

from hawser.core.rules.sensitive import MASK
from tests.integration.harness.world import BOTH, SHIP, SHORE, both_ways
from tests.integration.rules.test_sensitive import folders_with

TABLES = """
CREATE TABLE x_crew (passport VARCHAR(40) PRIMARY KEY); CREATE TABLE x_part (sku VARCHAR(40) PRIMARY KEY);
CREATE TABLE x_t (id INT PRIMARY KEY, passport VARCHAR(40), sku VARCHAR(40))"""
ON_TARGET = f"""{TABLES[:-1]},
  CONSTRAINT x_who FOREIGN KEY (passport) REFERENCES x_crew (passport),
  CONSTRAINT x_what FOREIGN KEY (sku) REFERENCES x_part (sku));
CREATE TABLE x_line (id INT PRIMARY KEY, job INT, FOREIGN KEY (job) REFERENCES x_t (id) ON DELETE CASCADE);
CREATE TABLE x_bill (id INT PRIMARY KEY, job INT, line INT,
  CONSTRAINT x_for_job FOREIGN KEY (job) REFERENCES x_t (id),
  CONSTRAINT x_for_line FOREIGN KEY (line) REFERENCES x_line (id));
INSERT INTO x_crew VALUES ('known')"""


@both_ways
def test_a_rejection_and_a_load_name_the_constraint_and_the_key(world):
    rows = "INSERT INTO x_t VALUES (1, 'known', 'seal'), (2, NULL, NULL), (3, NULL, NULL)"
    output = world.load(TABLES, rows, ON_TARGET, sensitive=["passport"])
    missing = world.named('constraint "x_what" of fleet.x_t (sku) finds no row in fleet.x_part')
    assert f"{missing}. Its row has the key 1, and sku = seal." in output
    world.read("INSERT INTO x_line VALUES (1, 3); INSERT INTO x_bill VALUES (1, 2, 1)")
    world.write("INSERT INTO x_t VALUES (4, 'E1234567', NULL); DELETE FROM x_t WHERE id IN (2, 3)")
    world.wait()
    causes = {key: reason.partition("constraint ")[2] for key, reason in world.rejections().items()}
    assert causes == {
        key: world.named(cause)
        for key, cause in {
            "1": '"x_what" of fleet.x_t (sku) finds no row in fleet.x_part. Its row has the key 1, and sku = seal',
            "2": '"x_for_job" of fleet.x_bill (job) has rows that refer to it. Its row has the key 2',
            "3": '"x_for_line" of fleet.x_bill (line) has rows that refer to its rows in fleet.x_line. '
            "Its row has the key 3",
            "4": '"x_who" of fleet.x_t (passport) finds no row in fleet.x_crew. '
            f"Its row has the key 4, and passport = {MASK}",
        }.items()
    }


def test_a_conflict_names_them_too_and_no_log_or_workflow_history_has_the_key(world):
    sku = secrets.token_hex(16)
    world.sync(TABLES, ON_TARGET, **BOTH, sensitive=["passport"])
    world.write("INSERT INTO x_t VALUES (1, NULL, %s)", [sku])
    world.wait()
    (conflict,) = world.conflicts("--state", "AWAITING_MANUAL")
    cause = (
        f'constraint "x_what" of fleet.x_t (sku) finds no row in fleet.x_part. Its row has the key 1, and sku = {sku}'
    )
    assert world.named(cause) in world.hawser("conflicts", "show", conflict["id"])
    stores = {f"{site}/{store}/data" for site in (SHIP, SHORE) for store in ("mysql", "kafka", "postgres")}
    assert {folder for folder in folders_with(world, sku) - stores if "client/state.sqlite" not in folder} == set()
