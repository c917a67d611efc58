"""The operator API's routes for proposals, with which a whole rule file is reviewed, approved and published."""

from typing import Annotated

from fastapi import Query, Request

from api.operator.calls import Identifier, Store, needs, new_router
from api.operator.rule_checks import check_rules
from api.operator.rules import Approving
from hawser.core.operator.operating import NumberPaging
from hawser.core.operator.people import Role
from hawser.core.operator.proposals import Proposal
from hawser.core.operator.publishing import Publication
from hawser.store.downlink import emission
from hawser.store.rules import proposal_queries, proposals, rules

router = new_router()


@router.get("/proposals")
async def list_proposals(store: Store, paging: Annotated[NumberPaging, Query()]) -> list[Proposal]:
    """Lists the open proposals, oldest first."""
    return await proposal_queries.open_proposals(store, paging.after, paging.limit)


@router.get("/proposals/{proposal}")
async def show_proposal(store: Store, proposal: Identifier) -> Proposal:
    """Returns a proposal, with all that it adds, changes and retires."""
    return await proposals.read(store, proposal)


@router.post("/proposals/{proposal}/approve", dependencies=[needs(Role.APPROVER)])
async def approve_proposal(store: Store, approving: Approving, proposal: Identifier) -> Proposal:
    """Approves all of a proposal's versions and retirements. By default, no version's author may approve it."""
    found, _ = await proposals.lock_open(store, proposal)
    await proposals.approve(store, found, approving)
    return await proposals.read(store, proposal)


@router.post("/proposals/{proposal}/publish", dependencies=[needs(Role.AUTHOR, Role.APPROVER)])
async def publish_proposal(request: Request, store: Store, approving: Approving, proposal: Identifier) -> Publication:
    """Publishes all of a proposal at once. If nobody has approved it yet, the caller must be allowed to approve it."""
    found, kept = await proposals.lock_open(store, proposal)
    checked = await check_rules(request, store, kept, await emission.read_renames(store), found.retired)
    publication = await rules.publication(store, await proposals.publish_file(store, found.versions, approving))
    return publication.model_copy(update={"warnings": checked.warnings})
