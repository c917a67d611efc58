"""The results of the checks that the `doctor` commands run."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """The result of one check, with advice on how to fix a failure."""

    check: str
    level: Literal["ok", "warning", "error"]
    message: str
    fix: str | None = None
