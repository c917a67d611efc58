"""The operator API's routes for the nodes' identities and attributes."""

from typing import Annotated

from fastapi import Query, Request

from api.operator.calls import Administrator, Store, new_router
from hawser.core.base.errors import InvalidInputError
from hawser.core.base.fields import Name
from hawser.core.operator.operating import EnrolmentCode, NewNode, Node, NodeChange, Paging
from hawser.core.operator.site_keys import SiteKeys
from hawser.core.rows.changes import SHORE
from hawser.shore import shore_keys
from hawser.site.capture.key_checks import no_offset_left
from hawser.store.nodes import config, identity
from hawser.store.operator import status
from hawser.store.rules import key_queries

router = new_router()


@router.get("/nodes")
async def list_nodes(store: Store, paging: Annotated[Paging, Query()]) -> list[Node]:
    """Lists nodes in the order of their names."""
    return await status.read_nodes(store, await identity.node_ids(store, paging.after, paging.limit))


@router.post("/nodes")
async def add_node(store: Store, person: Administrator, node: NewNode) -> EnrolmentCode:
    """Adds a ship, and returns its one-time enrolment code. A node that exists but has no token gets a new code."""
    code, expires_at = await identity.add_node(store, node.id, node.attributes, person)
    return EnrolmentCode(id=node.id, code=code, expires_at=expires_at)


@router.get("/nodes/{node}")
async def show_node(store: Store, node: Name) -> Node:
    """Returns one node with its link, settings, capture and positions."""
    await identity.require_node(store, node)
    return (await status.read_nodes(store, [node]))[0]


@router.get("/nodes/{node}/keys")
async def show_keys(request: Request, store: Store, node: Name) -> SiteKeys:
    """Returns the step and the offset of a ship, or of `shore`, for rules with interleaved keys."""
    if node.lower() == SHORE:
        node, share = SHORE, shore_keys.SHORE_SHARE
    else:
        await identity.require_node(store, node)
        share = await key_queries.key_share(store, node)
    if not share.is_available:
        raise InvalidInputError(no_offset_left(node, share))
    return SiteKeys.of(node, share, await shore_keys.small_columns(request.app.state.mysql))


@router.patch("/nodes/{node}")
async def change_node(store: Store, person: Administrator, node: Name, change: NodeChange) -> Node:
    """Changes some of a node's attributes or settings."""
    if "id" in change.attributes:
        raise InvalidInputError("A node's id is its name, and cannot be set as an attribute.")
    await identity.set_attributes(store, node, change.attributes, person)
    await config.change(store, node, change.settings, person)
    return await show_node(store, node)


@router.post("/nodes/{node}/rotate")
async def rotate_token(store: Store, person: Administrator, node: Name) -> Node:
    """Asks a ship to replace its token."""
    await identity.request_rotation(store, node, person)
    return await show_node(store, node)


@router.post("/nodes/{node}/revoke")
async def revoke_node(store: Store, person: Administrator, node: Name) -> Node:
    """Revokes a ship's token, so that the gateway refuses its calls."""
    await identity.revoke(store, node, person)
    return await show_node(store, node)
