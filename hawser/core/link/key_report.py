"""What a site has found about its interleaved keys. See hawser/site/capture/key_checks.py."""

from typing import ClassVar

from pydantic import BaseModel

from hawser.core.link.protocol import Alarm


class KeyReport(BaseModel):
    """The result of a site's last check, and what the next check needs to know of it."""

    KEY: ClassVar[str] = "KeyReport"

    alarms: list[Alarm] = []
    are_settings_wrong: bool = False
    corrected_ms: int = 0
    """When wrong settings were last found corrected. They explain the stray keys from before that."""
    surveyed_ms: int = 0
    scarce: dict[str, int] = {}
    """The columns that the last survey found running out, each with the number of keys that it had left."""
