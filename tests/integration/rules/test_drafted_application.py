"""The draft of an application's schema syncs that application with no edit."""

import shlex

from tests.integration.harness.world import OTHER_SHIP, SHIP, SHORE

ID = "id BIGINT AUTO_INCREMENT PRIMARY KEY"
APPLICATION = f"""
    CREATE TABLE x_ships ({ID}, call_sign CHAR(5) NOT NULL UNIQUE);
    CREATE TABLE x_logins ({ID}, email VARCHAR(80) NOT NULL, password_digest VARCHAR(60) NOT NULL);
    CREATE TABLE x_sailors ({ID}, x_hull BIGINT, passport VARCHAR(9), FOREIGN KEY (x_hull) REFERENCES x_ships (id));
    CREATE TABLE x_oils ({ID}, grade VARCHAR(9) NOT NULL UNIQUE);
    CREATE TABLE x_pumps ({ID}, x_hull BIGINT NOT NULL, FOREIGN KEY (x_hull) REFERENCES x_ships (id));
    CREATE TABLE x_pump_oils (pump_id BIGINT NOT NULL, oil_id BIGINT NOT NULL, UNIQUE (pump_id, oil_id),
      FOREIGN KEY (pump_id) REFERENCES x_pumps (id) ON DELETE CASCADE, FOREIGN KEY (oil_id) REFERENCES x_oils (id));
    CREATE TABLE x_defects ({ID}, finder_id BIGINT, pump_id BIGINT NOT NULL, story LONGTEXT, state CHAR(5),
      FOREIGN KEY (finder_id) REFERENCES x_sailors (id), FOREIGN KEY (pump_id) REFERENCES x_pumps (id));
    CREATE TABLE x_photos ({ID}, defect_id BIGINT NOT NULL, image LONGBLOB NOT NULL,
      FOREIGN KEY (defect_id) REFERENCES x_defects (id) ON DELETE CASCADE);
    CREATE TABLE x_stock ({ID}, x_hull BIGINT NOT NULL, oil_id BIGINT NOT NULL, quantity INT NOT NULL,
      FOREIGN KEY (x_hull) REFERENCES x_ships (id), FOREIGN KEY (oil_id) REFERENCES x_oils (id));
    CREATE TABLE x_stock_log ({ID}, x_hull BIGINT NOT NULL, note VARCHAR(9));
    CREATE TRIGGER x_logging AFTER INSERT ON x_stock FOR EACH ROW
      INSERT INTO x_stock_log (x_hull, note) VALUES (NEW.x_hull, 'opened')"""
ROWS = """
    INSERT INTO x_ships VALUES (1, 'A'), (2, 'B'); INSERT INTO x_logins VALUES (1, 'a@b', 'hash');
    INSERT INTO x_sailors VALUES (1, 1, 'P1'), (2, 2, 'P2'); INSERT INTO x_oils VALUES (1, 'SAE 30');
    INSERT INTO x_pumps VALUES (1, 1), (2, 2); INSERT INTO x_pump_oils VALUES (1, 1), (2, 1);
    INSERT INTO x_defects VALUES (1, 2, 1, 'It leaks.', 'open'), (2, 2, 2, NULL, 'open');
    INSERT INTO x_photos VALUES (1, 1, REPEAT('a', 1100000)), (2, 2, 'b');
    INSERT INTO x_stock VALUES (1, 1, 1, 10), (2, 2, 1, 20)"""


def test_the_draft_of_an_application_syncs_it_as_it_is_and_each_ship_has_only_its_own_rows(world):
    for site in (SHORE, SHIP, OTHER_SHIP):
        world.sql(site, APPLICATION)
    world.sql(SHORE, ROWS)
    tables = [name for (name,) in world.sql(SHORE, "SHOW TABLES") if name.startswith(world.prefix)]
    draft = world.json("rules", "draft", *tables, "--ship-table", "x_ships")
    assert list(draft["left_out"]) == [world.named("fleet.x_logins"), world.named("fleet.x_stock_log")]
    file = world.folder / "rules.yaml"
    file.write_text(draft["text"])
    for number, command in enumerate(draft["commands"][:2], start=1):
        world.hawser(*shlex.split(command.replace("VALUE", str(number)))[1:])
    world.interleave(*(command.removeprefix("hawser nodes keys ") for command in draft["commands"][2:]))
    assert "to all ships" not in world.hawser("rules", "apply", file, "--publish", "--wait")

    def on(site, query):
        return [row[0] if len(row) == 1 else row for row in world.sql(site, query)]

    for own, ship in enumerate((SHIP, OTHER_SHIP), start=1):
        for table in ("ships", "sailors", "pumps", "pump_oils", "defects", "photos", "stock"):
            assert [row[0] for row in world.sql(ship, f"SELECT * FROM x_{table}")] == [own], table
        assert (on(ship, "SELECT passport FROM x_sailors"), on(ship, "SELECT id FROM x_logins")) == ([None], [])
    assert on(SHIP, "SELECT finder_id, story, LENGTH(image) FROM x_defects, x_photos") == [(2, "It leaks.", 1100000)]

    with world.offline():
        for site, change in ((SHIP, "- 3"), (SHORE, "+ 5")):
            world.sql(site, f"UPDATE x_stock SET quantity = quantity {change} WHERE id = 1")
            world.sql(
                site,
                "INSERT INTO x_defects (pump_id) VALUES (1); INSERT INTO x_photos VALUES (NULL, LAST_INSERT_ID(), 'c')",
            )
        world.sql(SHIP, "DELETE FROM x_defects WHERE id = 1; DELETE FROM x_pump_oils")
    world.wait()
    for site, logged in ((SHIP, [1]), (SHORE, [1, 2])):
        assert on(site, "SELECT quantity FROM x_stock WHERE id = 1") == [12]
        assert on(site, "SELECT image FROM x_photos WHERE id <> 2") == [b"c", b"c"]
        assert on(site, "SELECT x_hull FROM x_stock_log ORDER BY 1") == logged
    assert (on(OTHER_SHIP, "SELECT id FROM x_defects"), on(SHORE, "SELECT pump_id FROM x_pump_oils")) == ([2], [2])
    assert (world.verify(rule="x_defects"), world.verify(rule="x_photos")) == ({}, {})
