"""A rule file that is kept in git is checked, approved and published as a whole."""

from tests.integration.harness.world import OTHER_SHIP, SHIP, SHORE

TABLES = ";".join(f"CREATE TABLE x_{name} (id INT PRIMARY KEY, vessel_id BIGINT, n INT)" for name in "abc")


def test_one_person_stores_a_file_and_another_approves_all_of_it_once(office_world):
    world = office_world
    world.create(TABLES)
    author, approver = ({"HAWSER_TOKEN": world.add_user(role, role)} for role in ("author", "approver"))

    def published():
        return {rule["name"][-1]: rule["published_version"] for rule in world.json("rules", "list")}

    file = world.rule_file(world.rule("x_a", nodes=None), world.rule("x_b", nodes=None))
    world.hawser("rules", "apply", file, "--dry-run", env=author)
    world.hawser("rules", "apply", file, "--dry-run", "--exit-code", env=approver, status=1)
    assert "needs the role author" in world.hawser("rules", "apply", file, "--publish", env=approver, status=1)
    assert "hawser rules publish --proposal 1" in world.hawser("rules", "apply", file, env=author)
    assert "not published" in world.hawser("rules", "apply", file, "--dry-run", "--exit-code", status=1)
    world.hawser("rules", "apply", file, "--publish", env=approver)
    assert "No changes" in world.hawser("rules", "apply", file, "--dry-run", "--exit-code", "--prune")
    assert "Nothing to publish" in world.hawser("rules", "apply", file, env=author)

    file = world.rule_file(world.rule("x_a", nodes=None))
    world.hawser("rules", "apply", file, "--dry-run", "--exit-code")
    assert "would be retired" in world.hawser("rules", "apply", file, "--dry-run", "--exit-code", "--prune", status=1)
    assert "needs approval" in world.hawser("rules", "apply", file, "--prune", "--publish", env=author, status=1)
    withdrawn = world.json("rules", "apply", file, "--prune")["proposal"]

    shared = world.rule("x_c", nodes=None, direction="down")
    file = world.rule_file(world.rule("x_a", nodes=None, priority="high"), shared)
    exposure = world.named('rule "x_c" gives one ship\'s rows of fleet.x_c to all ships')
    assert exposure in world.hawser("rules", "apply", file, "--dry-run")
    assert exposure in world.hawser("rules", "apply", file, "--prune", env=author)
    assert "superseded" in world.hawser("rules", "publish", "--proposal", withdrawn, env=approver, status=1)
    assert exposure in world.hawser("rules", "show", "x_c", env=approver)
    (proposal,) = (entry["id"] for entry in world.json("rules", "review"))
    assert "needs approval" in world.hawser("rules", "publish", "--proposal", proposal, env=author, status=1)
    assert published() == {"a": 1, "b": 1, "c": None}
    for command in (["review"], ["approve", "--proposal", proposal]):
        seen = world.hawser("rules", *command, env=approver)
        print(seen)
        for text in ("~ priority: normal -> high", "direction: down", "x_b: retired", exposure):
            assert world.named(text) in seen
    # Applying the same file again, as a pipeline may, keeps the approval.
    assert f"--proposal {proposal}" in world.hawser("rules", "apply", file, "--prune", env=author)
    publication = world.json("rules", "review", proposal)["versions"]
    assert publication == {world.named("x_a"): 2, world.named("x_b"): None, world.named("x_c"): 1}
    world.hawser("rules", "publish", "--proposal", proposal, env=author)
    assert (published(), world.json("rules", "review")) == ({"a": 2, "b": None, "c": 1}, [])
    assert world.audit("x_b")[-1] == ("author", "rule.retire")

    own = world.json("rules", "apply", world.rule_file(world.rule("x_a", nodes=None, priority="low")))["proposal"]
    assert "admin wrote it" in world.hawser("rules", "publish", "--proposal", own, status=1)


def test_a_renamed_rule_replaces_the_old_one_in_one_switch_and_only_ships_that_run_all_are_active(world):
    world.create(TABLES)
    world.sql(OTHER_SHIP, TABLES.partition(";")[0])
    ships = {"nodes": [SHIP, OTHER_SHIP]}
    world.publish(world.rule("x_a", **ships))
    file = world.rule_file(world.rule("x_a", name="x_new", **ships), world.rule("x_b", **ships))
    assert "could both handle" in world.hawser("rules", "apply", file, status=2)
    with world.writing(SHIP, (f"INSERT INTO x_a (id) VALUES ({at})" for at in range(10_000))):
        output = world.hawser("rules", "apply", file, "--prune", "--publish", "--wait", status=2)
    print(output)
    for text in ("x_a: retired", f"Active on {SHIP}.", f"Refused by {OTHER_SHIP}."):
        assert world.named(text) in output
    world.wait()
    assert world.dump(SHORE, "x_a") == world.dump(SHIP, "x_a")
    assert world.json("rules", "show", "x_a")["published_version"] is None


def test_a_dry_run_has_the_refusals_that_the_shore_can_foresee(world):
    world.create("CREATE TABLE x_t (id INT PRIMARY KEY, vessel_id BIGINT, zone CHAR(9) CHARSET latin1)")
    name = world.named("x_vessel")

    def refusal(*options, status=2, **settings):
        file = world.rule_file(world.rule(nodes=[SHIP, OTHER_SHIP], **settings))
        output = world.hawser("rules", "apply", file, *options, status=status)
        print(output)
        return output

    for options in (["--dry-run"], []):
        assert f'On {SHIP} that is "{SHIP}", which is not a whole' in refusal(
            *options, filter={"vessel_id": "$node.id"}
        )
    world.hawser("nodes", "set", SHIP, "--attr", f"{name}=1")
    by_ship = {"filter": {"vessel_id": f"$node.{name}"}}
    assert f"hawser nodes set {OTHER_SHIP} --attr {name}=VALUE" in refusal("--dry-run", **by_ship)
    world.hawser("nodes", "set", OTHER_SHIP, "--attr", f"{name}=南")
    assert f'On {OTHER_SHIP} that is "南"' in refusal("--dry-run", direction="down", **by_ship)
    assert "character set" in refusal("--dry-run", direction="down", filter={"zone": f"$node.{name}"})
    # One ship's wrong attribute does not keep the rule from the others.
    assert "warning" in refusal(status=0, **by_ship)
    world.hawser("nodes", "set", OTHER_SHIP, "--attr", f"{name}=2")
    assert "warning" not in refusal("--dry-run", status=0, **by_ship)


def test_an_approver_sees_all_that_differs_from_the_published_rule_whatever_drafts_came_between(office_world):
    world = office_world
    world.create(TABLES)
    approver = {"HAWSER_TOKEN": world.add_user("approver", "approver")}

    def store(**settings):
        return world.json("rules", "apply", world.rule_file(world.rule("x_a", nodes=None, **settings)))["proposal"]

    store(columns=["id"])
    proposal = store(columns=["id"], priority="high")
    assert "direction: up" in world.hawser("rules", "publish", "--proposal", proposal, env=approver)
    store(priority="high")
    proposal = store(priority="low")
    for command in (["review", proposal], ["show", "x_a"], ["approve", "x_a"]):
        assert "+ column vessel_id" in world.hawser("rules", *command, env=approver)
