"""A node's identity: TLS, enrolment, token rotation and revocation, and what a node may read and write."""

import json
import secrets

import httpx
import pytest

from hawser import __version__
from hawser.core.messages import wire
from hawser.core.rows.changes import Batch, Change, Operation
from tests.integration.harness.calling import client, enrolment, ship_token
from tests.integration.harness.world import SHIP, eventually


@pytest.fixture
def node_client(world, token):
    """An HTTPS client for the gateway, with the token of the node `x_node`."""
    return client(world, "gateway", token)


def insert(seq, assignment, key, values, columns=None):
    """Returns a change that inserts a row. By default its values are for the columns that follow the key."""
    columns = tuple(range(len(key), len(key) + len(values))) if columns is None else columns
    return Change(seq, assignment, Operation.INSERT, key, columns, values, None, (1, seq, 0), 0, None, None)


def test_the_heartbeat_reports_the_client_version(world):
    node = world.node()
    assert (node["online"], node["client_version"]) == (True, __version__)
    assert __version__ in world.hawser("nodes", "list")


def test_a_ship_trusts_only_the_shores_certificate(world):
    settings = world.layout.config(SHIP).read_text()
    config = world.folder / "ship.toml"
    kept = [line for line in settings.splitlines() if not line.startswith(("ca_file", "state_dir"))]
    config.write_text("\n".join([*kept, f'state_dir = "{world.folder}"']))
    assert "CERTIFICATE_VERIFY_FAILED" in world.ship("enroll", "any", config=config, status=1)
    config.write_text(settings.replace("https://", "http://"))
    assert "gateway_url" in world.ship("status", config=config, status=2)
    for role in ("gateway", "api"):
        with pytest.raises(httpx.TransportError):
            httpx.get(world.layout.url(f"shore/{role}").replace("https", "http") + "/healthz", trust_env=False)


def test_an_enrolment_code_works_once_and_expires(world):
    gateway, request = client(world, "gateway"), enrolment(world.json("nodes", "add", "x_船")["code"])
    identity = {"node": world.named("x_船"), "epoch": 1}
    assert gateway.post("/enroll", json=request).json() == identity
    assert gateway.post("/enroll", json=enrolment(request["code"])).status_code == 401
    # The same ship may ask again, if the answer was lost.
    assert gateway.post("/enroll", json=request).json() == identity
    assert "already enrolled" in world.hawser("nodes", "add", "x_船", status=2)
    stored = str(world.inside.postgres("SELECT n::text FROM nodes n"))
    assert not any(
        secret in stored or secret.encode().hex() in stored for secret in (request["code"], request["token"])
    )

    world.hawser("nodes", "revoke", "x_船")
    late = world.json("nodes", "add", "x_船")["code"]
    world.inside.postgres("UPDATE nodes SET code_expires_at = now() WHERE id = $1", identity["node"])
    assert gateway.post("/enroll", json=enrolment(late)).status_code == 401
    rebuilt = enrolment(world.json("nodes", "add", "x_船")["code"], state="rebuilt")
    assert gateway.post("/enroll", json=rebuilt).json()["epoch"] == 2
    world.hawser("nodes", "revoke", "x_船")


def test_the_old_token_works_until_the_new_one_is_first_used(world, node_client):
    world.hawser("nodes", "rotate", "x_node")
    assert node_client.post("/news", json={}).json()["rotate"]
    token = secrets.token_urlsafe(32)
    node_client.post("/token", json={"token": token}).raise_for_status()
    assert node_client.post("/news", json={}).status_code == 200
    assert "rotate" not in client(world, "gateway", token).post("/news", json={"wait": False}).json()
    assert node_client.post("/news", json={}).status_code == 401


def test_a_ship_that_was_away_rotates_its_token_by_itself(world):
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY)")
    old = ship_token(world)
    world.fleet.link(SHIP, up=False)
    world.hawser("nodes", "rotate", SHIP)
    world.write("INSERT INTO x_t VALUES (1)")
    world.fleet.link(SHIP, up=True)
    eventually(lambda: not world.node()["rotation_pending"])
    world.assert_equal()
    assert client(world, "gateway", old).post("/news", json={}).status_code == 401


def test_a_revoked_ship_is_locked_out_and_keeps_its_backlog_until_it_enrols_again(world):
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY)")
    epoch = world.node()["epoch"]
    world.hawser("nodes", "revoke", SHIP)
    try:
        world.write("INSERT INTO x_t VALUES (1)")
        eventually(
            lambda: (status := world.ship_status())["pending_events"] and "revoked" in (status["link_error"] or "")
        )
        assert (world.node()["online"], world.read("SELECT * FROM x_t")) == (False, [])
        assert "revoked" in world.ship("doctor", status=1)
    finally:
        world.ship("enroll", world.json("nodes", "add", SHIP)["code"])
    world.assert_equal()
    assert world.node()["epoch"] == epoch


def test_a_node_reads_only_its_own_rules_and_writes_only_as_itself(world, node_client):
    world.create(
        "CREATE TABLE x_t (id INT PRIMARY KEY); CREATE TABLE x_u (v CHAR(20), id INT, n DECIMAL, PRIMARY KEY (v, id))"
    )
    me = world.named("x_node")
    own = world.rule("x_u", nodes=[me], columns=[{"shore": "v", "value": "$node.id"}, "id", "n"])
    world.publish(world.rule(), own)
    (offered,) = node_client.post("/news", json={}).json()["rules"]["assignments"]
    assert offered["rule"]["name"] == world.named("x_u")

    def send(*changes, epoch=1):
        return node_client.post("/batches", content=wire.encode(Batch(epoch, list(changes))))

    ((foreign,),) = world.inside.postgres("SELECT id FROM assignments WHERE rule = $1", world.named("x_t"))
    mine = offered["id"]
    assert send(insert(1, foreign, (1,), ())).status_code == 401
    assert send(insert(1, mine, (me, 1), ("1",)), epoch=2).status_code == 401
    answer = send(
        insert(1, mine, (SHIP, 1), ("1",)),
        insert(2, mine, (me, 2), ("1); DROP TABLE x; --",)),
        insert(3, mine, (me, 3), ("1", 5), columns=(2, 3)),
        insert(4, mine, (me, 4), ("1",)),
    )
    assert answer.json() == {"received": {world.named("x_u"): 4}}
    response = eventually(lambda: (response := node_client.post("/news", json={}).json()).get("finished") and response)
    assert [rejection["reason"] for rejection in reversed(response["rejections"])] == [
        "the row is outside what the rule lets this node write",
        'column "n" is given a value of another type',
        "the change does not have the rule's columns",
    ]
    assert world.read("SELECT v, id FROM x_u") == [(me, 4)]
    assert world.read("SELECT * FROM x_t") == []


def test_malformed_and_oversize_requests_are_refused_with_an_explanation(world, node_client):
    for path, body, status, words in (
        ("/batches", b"rubbish", 422, "not a Hawser batch"),
        ("/batches", b"HW\x09\x00", 422, "format 9"),
        ("/batches", bytes(wire.MAX_BATCH_BYTES + 1), 413, "larger than 32 MiB"),
        ("/report", b"{", 422, "invalid"),
        ("/news", json.dumps({"results": -1}), 422, "results"),
    ):
        response = node_client.post(path, content=body)
        assert (response.status_code, words in response.json()["error"]) == (status, True)


def test_every_route_of_the_operator_api_requires_a_persons_token(world):
    paths = client(world, "api").get("/openapi.json").json()["paths"]
    routes = [(method, path.replace("{", "").replace("}", "")) for path in paths for method in paths[path]]
    routes.remove(("post", "/sign-in"))
    assert len(routes) > 12
    for token in (None, "wrong", ship_token(world)):
        api = client(world, "api", token)
        assert {route: api.request(*route, json={}).status_code for route in routes} == dict.fromkeys(routes, 401)
    person = client(world, "gateway", world.layout.description()["token"])
    assert {person.post(path, json={}).status_code for path in ("/news", "/report", "/batches", "/token")} == {401}
    assert "needs a person's token" in world.hawser("status", status=1, env={"HAWSER_TOKEN": "wrong"})
