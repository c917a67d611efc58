"""The operator API's models for proposals: stored rule files that wait for one approval."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from hawser.core.base.errors import Problem
from hawser.core.operator.publishing import StoredRule


class ProposedRule(StoredRule):
    """A rule version that a proposal would publish, and that was not the published one."""

    differences: list[str] = Field([], description="How it differs from the published version, if there is one.")
    text: str = Field(description="The version as a rule file would have it.")
    sensitive: list[str] = Field(description="The sensitive columns that it syncs.")


class Proposal(BaseModel):
    """A stored rule file, which is approved and published as a whole.

    It is superseded once a later upload or publication names one of its rules, because it then no longer says what
    would change.
    """

    id: int
    state: Literal["open", "published", "superseded"]
    author: str
    approver: str | None
    created_at: datetime
    versions: dict[str, int | None] = Field(description="Each rule's version. Null retires the rule.")
    rules: list[ProposedRule] = Field(description="The rules that it adds or changes.")
    warnings: list[Problem]

    @property
    def retired(self) -> list[str]:
        return sorted(name for name, version in self.versions.items() if version is None)
