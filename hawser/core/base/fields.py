"""The pydantic field types that rules, settings and messages share, each with its limits."""

import re
from functools import cache
from importlib.resources import files
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from hawser.core.base.units import parse_seconds, parse_size
from hawser.core.base.windows import Windows, normal_window

MAX_AGE_DAYS = 36_600
MAX_PAGE = 5000
"""The most items on one page of the operator API."""
MAX_IDS = 500
"""The most ids that one call of the operator API may name."""
_MAX_WINDOWS = 24
_T = TypeVar("_T")


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _zone(name: str) -> str:
    """Returns the official spelling of a time zone's name."""
    official = _zones_by_lower_name().get(name.strip().lower())
    if official is None:
        raise ValueError(f'"{name}" is not a time zone such as UTC or Asia/Shanghai')
    return official


@cache
def _zones_by_lower_name() -> dict[str, str]:
    return {name.lower(): name for name in files("tzdata").joinpath("zones").read_text("utf-8").split()}


def _name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,62}", text):
        raise ValueError("must be 1 to 63 letters, digits, dots, hyphens or underscores")
    return text


def _period(text: str) -> str:
    if not 1 <= parse_seconds(text) <= 366 * 86400:
        raise ValueError("must be between 1s and 366d")
    return text


def _size(value: object) -> int:
    size = value if isinstance(value, int) else parse_size(str(value))
    if not 0 <= size < 2**60:
        raise ValueError("is larger than any disk")
    return size


def _age(text: str) -> str:
    if parse_seconds(text) > MAX_AGE_DAYS * 86400:
        raise ValueError(f"must be at most {MAX_AGE_DAYS}d")
    return text


def _windows(source: object) -> Windows:
    """Parses transfer windows from a list, or from text with commas between them."""
    listed = source.split(",") if isinstance(source, str) else source or []
    if not isinstance(listed, list | tuple) or len(listed) > _MAX_WINDOWS:
        raise ValueError(f'must be a list of up to {_MAX_WINDOWS} windows, such as ["22:00-06:00"]')
    return tuple(sorted({normal_window(str(text)) for text in listed}))


Count = Annotated[int, Field(ge=0, lt=2**62)]
ShortText = Annotated[str, Field(max_length=2000, pattern=r"^[^\x00]*$")]
Period = Annotated[str, AfterValidator(_period)]
Age = Annotated[str, AfterValidator(_age)]
Size = Annotated[int, BeforeValidator(_size, json_schema_input_type=int | str)]
TransferWindows = Annotated[Windows, BeforeValidator(_windows, json_schema_input_type=list[str] | str)]
AnyCase = Annotated[_T, BeforeValidator(_lower)]
"""A choice that may be typed in any letter case. It is stripped and lowered before it is validated."""
Name = Annotated[str, AfterValidator(_name)]
Zone = Annotated[str, AfterValidator(_zone)]


class AliasedModel(BaseModel):
    """A model whose fields have been renamed in Python. Its JSON keeps the released keys, as the fields' aliases."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)
