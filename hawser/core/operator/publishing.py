"""The operator API's models for drafting, storing and publishing rules, and for their rollout."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field, JsonValue

from hawser.core.base.errors import Problem
from hawser.core.base.fields import AnyCase, Count, Name, ShortText
from hawser.core.operator.loads import Snapshot
from hawser.core.operator.operating import Paging
from hawser.core.rules.rules import MAX_RULES


class RuleUpload(BaseModel):
    """A request to check rules and store new versions of them, and optionally to publish those."""

    rules: list[JsonValue] = Field(description="The rules, as in a rule file.")
    dry_run: bool = False
    publish: bool = False
    prune: bool = Field(False, description="Also retires the published rules that `rules` lacks.")


class StoredRule(BaseModel):
    """The version that an upload has stored for one rule, or would store in a dry run."""

    name: str
    version: int
    changed: bool
    published: bool = Field(False, description="Whether this version was the published one before the upload.")
    differences: list[str] = Field(
        [], description="How it differs from the published version, or else from the latest."
    )
    consequences: list[str] = Field([], description="What publishing it does to the rows that exist.")


class Applied(BaseModel):
    """The result of a rule upload. `publication` is an id if the rules were also published."""

    rules: list[StoredRule]
    warnings: list[Problem]
    publication: int | None
    retired: list[str] = Field([], description="The published rules that `prune` retires with these versions.")
    differs: bool = Field(False, description="Whether publishing the upload changes which versions are published.")
    proposal: int | None = Field(None, description="The id under which the stored rules wait for approval.")

    @property
    def versions(self) -> dict[str, int | None]:
        """What a publication of the upload holds: each rule's version, or None to retire the rule."""
        return {rule.name: rule.version for rule in self.rules} | dict.fromkeys(self.retired)


class RolloutEntry(BaseModel):
    """How far one node has got with one rule: the version that it should run, and the one that it runs."""

    node: str
    rule: str
    wanted_version: int | None
    active_version: int | None
    state: Literal["waiting", "active", "refused"]
    problems: list[Problem]
    start_position: str | None
    online: bool
    reason: str | None = Field(None, description="Why the node does not run the wanted version.")
    client_version: str | None = None
    needs_newer_client: list[str] = Field([], description="The features of the wanted version that its client lacks.")
    warnings: list[Problem] = Field([], description="The node's triggers that harm the version that it runs.")


class Publication(BaseModel):
    """Rule versions that were published together, and their rollout. A null version retires its rule."""

    id: int
    versions: dict[str, int | None]
    offered: bool = Field(description="Whether the nodes have been offered the versions, and the shore has switched.")
    finished: bool
    warnings: list[Problem] = []
    consequences: list[str] = []
    nodes: list[RolloutEntry]
    overtaken: list[str] = Field([], description="The rules that a later publication has changed. `nodes` lacks them.")
    loads: list[Snapshot] = Field([], description="The loads of its rules, except those that had finished before it.")


RuleState = Literal["draft", "approved", "published", "retired"]


class RuleSummary(BaseModel):
    """A rule, with its latest version and its published version."""

    name: str
    version: int
    published_version: int | None
    state: RuleState
    table: str
    direction: str
    priority: str


class RuleVersion(BaseModel):
    """One stored version of a rule."""

    version: int
    state: RuleState
    author: str
    approver: str | None
    created_at: datetime
    definition: dict[str, JsonValue]
    text: str = Field(description="The version as a rule file would have it.")
    differences: list[str] = Field(description="How it differs from the version before it.")


class RuleDetail(RuleSummary):
    """A rule with its versions and its rollout."""

    versions: list[RuleVersion]
    differences: list[str] = Field([], description="How the latest version differs from the published one, if any.")
    consequences: list[str] = Field(description="What publishing the latest version does to the rows that exist.")
    warnings: list[Problem] = Field([], description="What the author was told of the latest version, if unpublished.")
    rollout: dict[Literal["waiting", "active", "refused"], int] = Field(
        description="The number of nodes in each state."
    )
    nodes: list[RolloutEntry] = Field(description="The first page of its rollout.")


class RolloutQuery(Paging):
    """Selects one page of a rule's rollout. For the next page, give the last node as `after`."""

    behind: bool = Field(False, description="Only the nodes that do not run the published version.")


class Reviewed(BaseModel):
    """Names the version of a rule that the caller has reviewed, and now approves or publishes."""

    version: Count | None = Field(None, description="The call is refused if the rule has a newer version than this.")


class DraftRequest(BaseModel):
    """A request to draft a rule file for some of the shore's tables."""

    tables: list[ShortText] = Field(
        min_length=1, max_length=MAX_RULES, description="Each as db.table, db.* or a bare name."
    )
    direction: AnyCase[Literal["up", "down", "both"]] | None = None
    nodes: list[Name] = Field([], max_length=1000)
    keys_kept_apart: ShortText | None = None
    ship_table: ShortText | None = Field(None, description="The table that has one row for each ship.")
    ship_columns: list[ShortText] = Field(
        [], max_length=100, description="The columns that name a row's ship, each as column or table.column."
    )
    shared: bool = Field(False, description="Says that no row belongs to one ship, whatever the names suggest.")


class RuleDraft(BaseModel):
    """A drafted rule file, as YAML text."""

    text: str
    left_out: dict[str, str] = Field(description="The tables that have no rule, or only one in comments, and why.")
    notes: list[str] = Field([], description="What the draft assumes: whose the rows are, and which way they go.")
    commands: list[str] = Field([], description="The commands to run before the file is applied.")
