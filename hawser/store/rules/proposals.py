"""Stores a rule file as a proposal, so that one approval and one publication cover all that the file changes.

Whoever changes a proposal holds the lock on the rules.
"""

from collections.abc import Mapping

from hawser.core.base.errors import ForbiddenError, NotFoundError, StaleRequestError
from hawser.core.operator.people import Role
from hawser.core.operator.proposals import Proposal, ProposedRule
from hawser.core.operator.publishing import Applied, StoredRule
from hawser.core.rules.rules import Rule
from hawser.store.db import db_queries
from hawser.store.db.database import Session
from hawser.store.rules import proposal_queries, rule_queries, rules
from hawser.store.rules.assignments import read_version
from hawser.store.rules.proposal_queries import Versions


async def propose(session: Session, applied: Applied, by_name: Mapping[str, Rule], author: str) -> int | None:
    """Returns the id of the open proposal for a stored file, or None if the file is what is published already.

    A file that is applied again keeps its proposal, and so its approval.
    """
    versions = applied.versions
    if same := await proposal_queries.open_proposal_of(session, versions):
        await proposal_queries.set_warnings(session, same.id, applied.warnings)
        return same.id
    await proposal_queries.close_proposals(session, versions, are_published=False)
    if not applied.differs:
        return None
    running = await rules.published(session)
    proposed = [
        _describe(stored, by_name[stored.name], stored.name in running).model_dump(mode="json")
        for stored in applied.rules
        if not stored.published
    ]
    identifier = await proposal_queries.add_proposal(session, versions, proposed, applied.warnings, author)
    await _audit(session, author, "propose", await read(session, identifier))
    return identifier


def _describe(stored: StoredRule, rule: Rule, is_running: bool) -> ProposedRule:
    """Describes a version for its approver. A rule that is not running is new, whatever drafts it has had before."""
    fields = dict(stored) | {"differences": stored.differences if is_running else []}
    return ProposedRule(**fields, text=rules.as_rule_file(rule), sensitive=[*rule.sensitive])


async def _audit(session: Session, person: str, verb: str, proposal: Proposal) -> None:
    changes = [f"{rule.name} version {rule.version}" for rule in proposal.rules]
    changes += [f"retires {name}" for name in proposal.retired]
    await db_queries.audit(session, person, f"rule.{verb}", None, None, f"proposal {proposal.id}", ", ".join(changes))


async def read(session: Session, identifier: int) -> Proposal:
    if proposal := await proposal_queries.proposal(session, identifier):
        return proposal
    raise NotFoundError(f"There is no proposal {identifier}. See `hawser rules review`.")


async def lock_open(session: Session, identifier: int) -> tuple[Proposal, list[Rule]]:
    """Locks the rules, and returns a proposal with the rules that it would publish.

    Raises unless the proposal is still open, and its rules may run beside the published ones.
    """
    await rule_queries.lock_rules(session)
    proposal = await read(session, identifier)
    if proposal.state == "published":
        raise StaleRequestError(f"Proposal {identifier} has been published already.")
    latest = {row.rule: row for row in await rule_queries.latest_versions(session, None, None)}
    kept = {name: version for name, version in proposal.versions.items() if version}
    if proposal.state == "superseded" or any(latest[name].version != version for name, version in kept.items()):
        raise StaleRequestError(
            f"Proposal {identifier} is superseded: one of its rules has been stored or published since. "
            "See `hawser rules review` for a later one, or apply the file again."
        )
    candidates = [read_version(latest[name]) for name in kept]
    await rules.refuse_overlaps(session, candidates, proposal.retired)
    return proposal, [candidate.rule for candidate in candidates]


async def approve(session: Session, proposal: Proposal, by: rules.ApprovalContext) -> None:
    """Approves all of an open proposal's versions and retirements. Raises if the person may not approve one of them."""
    if proposal.approver:
        return
    if not by.caller.has(Role.APPROVER):
        raise ForbiddenError(
            f"Proposal {proposal.id} needs approval, and {by.caller.name} is no approver. "
            f"Have an approver run: hawser rules approve --proposal {proposal.id}"
        )
    for name, version in proposal.versions.items():
        if version:
            await rules.approve(session, name, version, by)
    await proposal_queries.approve_proposal(session, proposal.id, by.caller.name)
    await _audit(session, by.caller.name, "approve", proposal)


async def publish_file(session: Session, versions: Versions, by: rules.ApprovalContext) -> int:
    """Publishes a file's versions and retirements at once, and returns the publication's id.

    Only an approver may retire a rule, so anyone else needs an approved proposal of exactly these versions.
    """
    proposal = await proposal_queries.open_proposal_of(session, versions)
    retired = [name for name, version in versions.items() if version is None]
    if proposal and (retired or by.caller.has(Role.APPROVER)):
        await approve(session, proposal, by)
    elif retired and not by.caller.has(Role.APPROVER):
        raise ForbiddenError(
            f"Retiring {', '.join(retired)} needs approval, and {by.caller.name} is no approver. "
            "Apply the file without --publish, and have an approver run: hawser rules review"
        )
    return await rules.publish(session, versions, by)
