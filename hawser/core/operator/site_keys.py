"""The operator API's model of a site's step and offset, with the SQL that sets them."""

from collections.abc import Mapping
from typing import Self

from pydantic import BaseModel, Field

from hawser.core.rows.interleaving import KeyShare


class SiteKeys(BaseModel):
    """The AUTO_INCREMENT keys that a site generates under `keys: interleaved`: its offset, plus multiples of a step."""

    node: str
    step: int
    offset: int
    small_columns: dict[str, int] = Field(
        description="The shore's AUTO_INCREMENT columns that are smaller than BIGINT, each with the keys it has left."
    )
    sql: str = Field(description="What an administrator runs on the site's MySQL.")

    @classmethod
    def of(cls, node: str, share: KeyShare, small_columns: Mapping[str, int]) -> Self:
        first = ", ".join(str(share.offset + share.step * count) for count in range(3))
        comments = [
            f"Makes MySQL on {node} generate only the AUTO_INCREMENT keys {first} and so on, in all its tables.",
            "Run it as an administrator. Then reconnect the applications, because open sessions keep the old values.",
            "If the server has no SET PERSIST, as in a managed service, set both variables in its configuration.",
        ]
        if small_columns:
            comments.append("On the shore, these columns would run out early. Make each a BIGINT first:")
            comments += [f"  {name} has room for {left:,} more keys" for name, left in small_columns.items()]
        # A table's name can have a line break, which would end the comment.
        lines = ["-- " + "".join(letter if letter.isprintable() else " " for letter in text) for text in comments]
        sql = "\n".join([*lines, share.sql])
        return cls(node=node, step=share.step, offset=share.offset, small_columns=dict(small_columns), sql=sql)
