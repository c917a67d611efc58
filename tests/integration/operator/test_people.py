"""Roles, tokens and signing in, and whether the operator API keeps to its OpenAPI description."""

import re
import subprocess
import sys

import pytest

import hawser.cli.client
from bench.harness.seeding import Scale, rule_name, seed
from hawser.core.operator.people import Role
from hawser.sandbox.process import child_environment
from tests.integration.harness.calling import client, ship_token
from tests.integration.harness.world import eventually

CONSOLE = {"x-hawser-console": "1"}
# The routes that each set of roles may call. An administrator may call all of them.
ROUTES = {
    "viewer arbiter author approver": """
        GET fleet, GET status, GET events, GET whereabouts, GET rejections, GET audit, GET alerts, GET me, GET usage,
        GET nodes, GET nodes/{node}, GET nodes/{node}/history, GET nodes/{node}/settings, GET expiries, GET conflicts,
        GET rules, GET rules/{name}, GET rules/{name}/rollout, GET rule-schema, GET publications/{publication},
        GET nodes/{node}/keys,
        GET snapshots, GET snapshots/{snapshot}/keys, GET proposals, GET proposals/{proposal}, GET /metrics,
        POST barriers, POST barriers/outstanding, POST sign-in-links, POST sign-out""",
    "arbiter": """
        GET conflicts/{conflict}, GET snapshots/{snapshot}/replaced,
        POST conflicts/{conflict}/{verb}, POST conflicts/{verb},
        POST verifications, POST events/resend""",
    "author": "POST rule-drafts",
    "author approver": "POST rules, POST rules/{name}/publish, POST proposals/{proposal}/publish",
    "approver": """
        POST rules/{name}/approve, POST rules/{name}/rollback, POST rules/{name}/retire,
        POST proposals/{proposal}/approve, POST snapshots/{verb}, POST expiries""",
    "": """
        POST nodes, PATCH nodes/{node}, POST nodes/{node}/rotate, POST nodes/{node}/revoke, POST nodes/{node}/rollback,
        POST nodes/{node}/pause, POST nodes/{node}/resume, POST nodes/{node}/recover, POST nodes/{node}/retire,
        POST shore/recover,
        GET users, POST users, PATCH users/{name}, DELETE users/{name}, POST users/{name}/tokens,
        POST users/{name}/revoke""",
}
SCHEMATHESIS = f"""
# Names that exist take it past each route's first check.
[parameters]
"path.node" = "ship-0001"
"path.name" = "{rule_name(1)}"
"path.conflict" = 3
"path.publication" = 1

# It would restart the capture of the sandbox, which the office borrows. test_recovery.py calls it.
[[operations]]
include-path = "/v1/shore/recover"
enabled = false

# A POST to this address is one to /v1/conflicts/VERB.
[[operations]]
include-path = "/v1/conflicts/{{conflict}}"
checks.unsupported_method.enabled = false
checks.allow_header_conformance.enabled = false

[[operations]]
include-path = "/v1/conflicts/{{verb}}"
checks.unsupported_method.enabled = false
checks.allow_header_conformance.enabled = false
"""


def test_each_route_allows_exactly_the_roles_that_it_should(office_world, office):
    allowed = {
        (method, path if path[0] == "/" else f"/v1/{path}"): {"administrator", *roles.split()}
        for roles, routes in ROUTES.items()
        for method, path in map(str.split, routes.split(","))
    }
    anonymous = office.client("")
    described = anonymous.get("/openapi.json").json()["paths"]
    assert {(way.upper(), path) for path in described for way in described[path]} == {*allowed, ("POST", "/sign-in")}
    callers = {role: office.client(office_world.add_user(role, role)) for role in Role}
    for (method, template), roles in allowed.items():
        path = re.sub(r"\{\w+\}", "7", template.replace("{verb}", "pause" if "snapshots" in template else "cancel"))
        answers = {role: caller.request(method, path, json={}) for role, caller in callers.items()}
        assert {role for role, answer in answers.items() if answer.status_code != 403} == roles, template
        assert {answer.status_code for answer in answers.values()} <= {200, 204, 403, 404, 422}, template
        refused = anonymous.request(method, path, json={})
        assert refused.status_code == 401, template
        assert all(
            answer.json().keys() == {"error", "problems"} for answer in (refused, *answers.values()) if answer.is_error
        )
    assert [anonymous.get(path).status_code for path in ("/healthz", "/readyz", "/console/")] == [200] * 3
    assert anonymous.get("/v1/nothing").json() == {"error": "Not Found", "problems": []}


def test_a_ships_token_is_refused_by_the_api_and_a_persons_token_by_the_gateway(world):
    ships, persons = ship_token(world), world.layout.description()["token"]
    assert client(world, "api", ships).get("/v1/me").status_code == 401
    assert client(world, "api").post("/sign-in", json={"secret": ships}, headers=CONSOLE).status_code == 401
    answers = [client(world, "gateway", token).post("/report", json={}).status_code for token in (persons, ships)]
    assert answers == [401, 422]


def test_a_token_expires_or_is_revoked_and_roles_change_at_once(office_world, office):
    first = {"HAWSER_TOKEN": office_world.add_user("王芳", "Viewer")}
    assert "needs the role administrator, and 王芳 has viewer" in office_world.hawser("users", env=first, status=1)
    office_world.hawser("users", "set", "王芳", "--role", "administrator")
    assert "王芳" in office_world.hawser("users", "list", env=first)

    brief = {"HAWSER_TOKEN": office_world.json("users", "token", "王芳", "--expires-in", "1s")["token"]}
    eventually(lambda: "has expired" in office_world.hawser("status", env=brief, status=None))
    second = office_world.json("users", "token", "王芳")
    office_world.hawser("users", "revoke", "王芳", "--token", second["id"])
    assert "been revoked" in office_world.hawser("status", env={"HAWSER_TOKEN": second["token"]}, status=1)
    office_world.hawser("status", env=first)
    office_world.hawser("users", "remove", "王芳")
    assert "needs a person's token" in office_world.hawser("status", env=first, status=1)

    assert "no administrator" in office_world.hawser("users", "remove", "admin", status=2)
    assert "is taken" in office_world.hawser("users", "add", "ADMIN", "--role", "viewer", status=2)
    assert "730d" in office_world.hawser("users", "token", "admin", "--expires-in", "999d", status=2)
    kept = repr(office.sql("SELECT t::text FROM tokens t UNION ALL SELECT a::text FROM audit a"))
    assert (office.token in kept, office.token.encode().hex() in kept) == (False, False)


def test_a_sign_in_link_works_once_and_its_cookie_only_for_the_console(office_world, office):
    token, browser = office_world.add_user("duty", "viewer"), office.client("")
    code = office_world.hawser("console", env={"HAWSER_TOKEN": token}).strip().partition("#/sign-in?code=")[2]
    assert office.client(code).get("/v1/me").status_code == 401
    assert browser.post("/sign-in", json={"secret": code}).status_code == 403
    cookie = browser.post("/sign-in", json={"secret": code}, headers=CONSOLE).headers["set-cookie"]
    assert {"HttpOnly", "Secure", "SameSite=strict"} <= set(cookie.split("; "))
    assert browser.post("/sign-in", json={"secret": code}, headers=CONSOLE).status_code == 401
    assert browser.get("/v1/me", headers=CONSOLE).json()["name"] == "duty"
    assert browser.get("/v1/me").status_code == 401
    assert browser.post("/v1/sign-in-links", headers=CONSOLE).status_code == 422

    stolen = {**CONSOLE, "cookie": cookie.partition(";")[0]}
    browser.post("/v1/sign-out", headers=CONSOLE).raise_for_status()
    assert office.client("").get("/v1/me", headers=stolen).status_code == 401
    browser.post("/sign-in", json={"secret": f" {token}\r\n"}, headers=CONSOLE).raise_for_status()
    office_world.hawser("users", "revoke", "duty")
    assert browser.get("/v1/me", headers=CONSOLE).status_code == 401


def test_by_default_nobody_approves_their_own_rule(office_world, office):
    office_world.create("CREATE TABLE x_t (id INT PRIMARY KEY, n INT)")
    author, approver = ({"HAWSER_TOKEN": office_world.add_user(role, role)} for role in ("author", "approver"))
    file = office_world.rule_file(office_world.rule(nodes=None))
    assert "admin wrote it" in office_world.hawser("rules", "apply", file, "--publish", status=1)
    assert office_world.json("rules", "list") == []

    office_world.hawser("rules", "apply", file, env=author)
    assert "author is no approver" in office_world.hawser("rules", "publish", "x_t", env=author, status=1)
    stale = office.client().post(f"/v1/rules/{office_world.prefix}t/approve", json={"version": 0})
    assert stale.status_code == 409
    office_world.hawser("rules", "approve", "x_t", env=approver)
    office_world.hawser("rules", "publish", "x_t", env=author)
    assert office_world.audit() == [("author", "rule.store"), ("approver", "rule.approve"), ("author", "rule.publish")]

    office_world.hawser("rules", "apply", office_world.rule_file(office_world.rule(nodes=None, priority="high")))
    assert "admin wrote it" in office_world.hawser("rules", "approve", "x_t", status=1)
    assert office_world.json("rules", "show", "x_t")["published_version"] == 1


def test_lists_are_paged_and_filtered_on_the_server_and_the_cli_reads_every_page(office_world, office, monkeypatch):
    seed(office, Scale(nodes=130, rules=9, closed_conflicts=30, results=100))
    monkeypatch.setattr(hawser.cli.client, "MAX_PAGE", 7)
    for command, count in (
        ("nodes list", 130),
        ("rules list", 9),
        (f"rules rollout {rule_name(0)}", 130),
        ("conflicts list", 30 + 65),
        ("conflicts list --state CONFIRMED", 30),
        ("alerts list --active", 7),
        ("audit list --action conflict", 30),
    ):
        assert len(set(map(repr, items := office_world.json(*command.split())))) == len(items) == count, command
    assert len(office_world.json("status")["nodes"]) == 130
    silent = [f"ship-{number:04}" for number in range(3, 130, 20)]
    assert [node["id"] for node in office_world.json("status", "--problems", status=1)["nodes"]] == silent

    api = office.client()
    pages = [api.get("/v1/fleet", params={"offset": offset}).json() for offset in (0, 50, 100)]
    nodes = [node for page in pages for node in page["nodes"]]
    assert len({node["id"] for node in nodes}) == 130
    assert [bool(node["troubles"]) for node in nodes] == [at < pages[0]["with_problems"] for at in range(130)]
    assert api.get("/v1/fleet", params={"search": "南海", "show": "offline"}).json()["matching"] == 2
    assert len(api.get("/v1/conflicts", params={"limit": 3}).json()) == 3


@pytest.mark.long
def test_the_api_keeps_to_its_openapi_description(office_world, office, tmp_path):
    seed(office, Scale(nodes=4, rules=3, closed_conflicts=2, results=300))
    office_world.add_user(rule_name(1), "viewer")
    # The office has no intake, so each call that writes a fence would wait three seconds for it to be read.
    office.sql("UPDATE shore SET cursor = cursor || jsonb_build_object('fence', 1::bigint << 62)")
    (tmp_path / "schemathesis.toml").write_text(SCHEMATHESIS)
    # Hawser refuses much that a schema cannot rule out, such as a rule for a table that the shore lacks.
    options = "--seed 1 --max-examples 10 --phases coverage,fuzzing --generation-database none --no-color"
    options += " --exclude-checks positive_data_acceptance,negative_data_rejection"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{office.url}/openapi.json", *options.split()]
    command += ["--tls-verify", str(office_world.layout.ca_file), "--header", f"Authorization: Bearer {office.token}"]
    done = subprocess.run(command, cwd=tmp_path, env=child_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) generated", done.stdout)[1]) > 1000
    assert "intact" in office_world.hawser("audit", "verify")
