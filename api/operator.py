"""The api role: all that people can call. Sync goes on without it."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, Path, Query, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import JsonValue

from api.web import new_app, serve
from hawser.core.checks import check_on_shore, missing_table
from hawser.core.errors import InvalidInputError, Problem, RulesRefusedError, suggest
from hawser.core.operating import (
    Applied,
    Barriers,
    EnrolmentCode,
    EventPage,
    EventQuery,
    Failure,
    NewNode,
    Node,
    NodeChange,
    Outstanding,
    Publication,
    RuleDetail,
    RuleSummary,
    RuleUpload,
    Status,
)
from hawser.core.rules import Name, Rule, RuleFile, parse_rules
from hawser.settings import ShoreSettings
from hawser.site.catalog import read_tables, visible_tables
from hawser.site.mysql import MySQLPool
from hawser.store import assignments, identity, results, rules, status
from hawser.store.database import Database, Session

_MAX_REQUEST_BYTES = 8 << 20


async def _transaction(request: Request) -> AsyncIterator[Session]:
    async with request.app.state.database.transaction() as session:
        yield session


# It commits before the answer is sent.
Store = Annotated[Session, Depends(_transaction, scope="function")]


async def _person(
    store: Store, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
) -> str:
    return await identity.person(store, bearer.credentials if bearer else "")


async def _node_filter(store: Store, node: Name | None = None) -> str | None:
    if node:
        await identity.require_node(store, node)
    return node


Person = Annotated[str, Depends(_person)]
OnlyNode = Annotated[str | None, Depends(_node_filter)]
router = APIRouter(prefix="/v1", dependencies=[Depends(_person)], responses={"4XX": {"model": Failure}})


@router.get("/status")
async def read_status(store: Store, node: OnlyNode) -> Status:
    return await status.read_status(store, node)


@router.post("/barriers")
async def raise_barriers(store: Store, node: OnlyNode) -> Barriers:
    """Starts a wait: each node marks what it has committed so far."""
    return Barriers(barriers=await status.raise_barriers(store, node))


@router.post("/barriers/outstanding")
async def outstanding(store: Store, raised: Barriers, explain: bool = False) -> Outstanding:
    return Outstanding(outstanding=await status.outstanding(store, raised.barriers, explain))


@router.get("/events")
async def list_events(request: Request, store: Store, query: Annotated[EventQuery, Query()]) -> EventPage:
    """Changes that have their result, newest first."""
    await _node_filter(store, query.node)
    if query.rule:
        await rules.versions(store, query.rule)
    return await results.find(store, request.app.state.plans, query)


@router.get("/nodes")
async def list_nodes(store: Store) -> list[Node]:
    return await status.nodes(store)


@router.post("/nodes")
async def add_node(store: Store, node: NewNode) -> EnrolmentCode:
    code, expires_at = await identity.add_node(store, node.id, node.attributes)
    return EnrolmentCode(id=node.id, code=code, expires_at=expires_at)


@router.patch("/nodes/{node}")
async def change_node(store: Store, node: Name, change: NodeChange) -> Node:
    if "id" in change.attributes:
        raise InvalidInputError("A node's id is its name, and cannot be set as an attribute.")
    await identity.set_attributes(store, node, change.attributes)
    return (await status.nodes(store, node))[0]


@router.post("/nodes/{node}/rotate")
async def rotate_token(store: Store, node: Name) -> Node:
    await identity.ask_rotation(store, node)
    return (await status.nodes(store, node))[0]


@router.post("/nodes/{node}/revoke")
async def revoke_node(store: Store, node: Name) -> Node:
    await identity.revoke(store, node)
    return (await status.nodes(store, node))[0]


@router.get("/rule-schema")
async def rule_schema() -> dict[str, JsonValue]:
    """The JSON Schema of a rule file."""
    return RuleFile.model_json_schema()


@router.get("/rules")
async def list_rules(store: Store) -> list[RuleSummary]:
    return await rules.summaries(store)


@router.post("/rules")
async def apply_rules(request: Request, store: Store, person: Person, upload: RuleUpload) -> Applied:
    """Checks the rules and stores new versions, all or none."""
    candidates, problems = await _check(request.app.state.mysql, parse_rules({"rules": upload.rules}))
    known = [node.id for node in await status.nodes(store)]
    for rule, _ in candidates:
        for at, node in enumerate(rule.nodes or ()):
            if node not in known:
                message = f'names the node "{node}", which has not been added. {suggest(node, known)}'.strip()
                problems.append(Problem(rule.name, ("nodes", at), message, warning=True))
    if any(not problem.warning for problem in problems):
        raise RulesRefusedError(problems)
    stored = await rules.store(store, candidates, person, upload.dry_run)
    publication = None
    if upload.publish and not upload.dry_run:
        publication = await rules.publish(store, {rule.name: rule.version for rule in stored}, person)
    return Applied(rules=stored, warnings=problems, publication=publication)


async def _check(pool: MySQLPool, uploaded: list[Rule]) -> tuple[list[rules.Candidate], list[Problem]]:
    candidates, problems = [], []
    async with pool.connection() as mysql:
        tables = await read_tables(mysql, {rule.shore_table for rule in uploaded})
        for rule in uploaded:
            if table := tables.get(rule.shore_table):
                candidates.append(rules.Candidate(rule, table))
                problems += check_on_shore(rule, table)
            else:
                problems.append(missing_table(rule, rule.shore_table, "the shore", await visible_tables(mysql)))
    return candidates, problems


@router.get("/rules/{name}")
async def show_rule(store: Store, name: Name) -> RuleDetail:
    summary, versions = await rules.versions(store, name)
    return RuleDetail(**dict(summary), versions=versions, nodes=await assignments.rollout(store, [name]))


@router.post("/rules/{name}/publish")
async def publish_rule(store: Store, person: Person, name: Name) -> Publication:
    """Approves and publishes the latest version."""
    return await rules.publication(store, await rules.publish_latest(store, name, person))


@router.post("/rules/{name}/retire")
async def retire_rule(store: Store, person: Person, name: Name) -> Publication:
    return await rules.publication(store, await rules.retire(store, name, person))


@router.get("/publications/{publication}")
async def show_publication(store: Store, publication: Annotated[int, Path(ge=0, lt=2**62)]) -> Publication:
    return await rules.publication(store, publication)


def operator_app(database: Database, mysql: MySQLPool) -> FastAPI:
    app = new_app("Hawser operator API", database, _MAX_REQUEST_BYTES, openapi_url="/openapi.json")
    app.state.database, app.state.mysql, app.state.plans = database, mysql, assignments.Plans()
    app.include_router(router)
    return app


async def run_api(settings: ShoreSettings) -> None:
    async with Database.open(settings.postgres_dsn.get_secret_value()) as database:
        await serve(
            operator_app(database, MySQLPool(settings.mysql_dsn.get_secret_value())), settings, settings.api_port
        )
