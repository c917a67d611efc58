"""The operator API's route that drafts a rule file from the shore's own MySQL."""

from collections.abc import Collection

from fastapi import Request

from api.operator.calls import Store, needs, new_router
from hawser.core.operator.drafting.context import DraftContext, DraftSchema
from hawser.core.operator.drafting.rule_file import draft_rule_file
from hawser.core.operator.drafting.table_choice import choose_tables, named_ship_tables, with_ancestors
from hawser.core.operator.people import Role
from hawser.core.operator.publishing import DraftRequest, RuleDraft
from hawser.core.rows.schema import quote
from hawser.site.capture.connect import captures_database
from hawser.site.mysql.catalog import read_keys_and_triggers, read_tables, visible_tables
from hawser.site.mysql.connection import MySQL
from hawser.store.nodes import identity
from hawser.store.rules import rule_queries, rules

router = new_router()
_SAMPLE_ROWS = 1000


@router.post("/rule-drafts", dependencies=[needs(Role.AUTHOR)])
async def draft_rules(request: Request, store: Store, body: DraftRequest) -> RuleDraft:
    """Drafts a rule file for the shore's tables as they are now. Nothing is stored."""
    state = request.app.state
    nodes = await identity.node_ids(store, revoked=False)
    enrolled = {ship.id: ship.attributes for ship in await rule_queries.enrolled_ships(store)}
    async with state.mysql.connection() as mysql:
        visible, catalog = await visible_tables(mysql), await read_keys_and_triggers(mysql)
        chosen = choose_tables(body.tables, visible)
        wanted = with_ancestors([*chosen, *named_ship_tables(body, chosen, visible)], catalog.foreign_keys)
        tables = await read_tables(mysql, wanted, catalog)
        schema = DraftSchema(body, [name for name in chosen if name in tables], tables)
        innodb_tables = [name for name in schema.chosen if tables[name].engine == "InnoDB"]
        filled = {name for name in innodb_tables if await mysql.rows(f"SELECT 1 FROM {name.sql} LIMIT 1")}
        holds_ship_names = await _holds_ship_names(mysql, schema, nodes)
    capture = {} if body.direction == "up" else await state.capture.settings()
    context = DraftContext(
        filled,
        {node: enrolled.get(node, {}) for node in nodes},
        list((await rules.published(store)).values()),
        uncaptured={name.database for name in tables if not captures_database(capture, name.database)},
        policy=state.policy,
        counter_patterns=state.settings.counter_patterns,
        holds_ship_names=holds_ship_names,
    )
    return draft_rule_file(schema, context)


async def _holds_ship_names(mysql: MySQL, schema: DraftSchema, nodes: Collection[str]) -> bool:
    """Returns whether a sample of the text columns that name a ship has the name of a node."""
    names = {node.casefold() for node in nodes}
    for table, column in schema.name_columns:
        if schema.tables[table].engine == "InnoDB":
            sample = await mysql.texts(f"SELECT {quote(column)} FROM {table.sql} LIMIT {_SAMPLE_ROWS}")
            if any(value.casefold() in names for (value,) in sample):
                return True
    return False
