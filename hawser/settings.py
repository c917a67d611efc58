"""The settings of the ship client and of the shore's roles, which docs/settings.md describes.

In order of precedence, they come from `HAWSER_*` variables, from the files in `HAWSER_SECRETS_DIR`, and from the TOML
file `HAWSER_CONFIG`.
"""

import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import quote

from pydantic import BeforeValidator, DirectoryPath, Field, SecretStr, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict

from hawser.core.base.errors import InvalidInputError, suggest
from hawser.core.base.fields import AnyCase
from hawser.core.link.throttle import BATCHES_PER_SECOND
from hawser.core.messages.wire import Compression
from hawser.core.rules import counters, sensitive

_MIN_KEY_CHARACTERS = 32
_CommaSeparated = Annotated[
    tuple[Annotated[str, Field(pattern=r"[^\s_-]")], ...],
    NoDecode,
    BeforeValidator(lambda given: [word.strip() for word in given.split(",")] if isinstance(given, str) else given),
]


class SiteSettings(BaseSettings):
    """The settings that a ship and the shore both have."""

    model_config = SettingsConfigDict(env_prefix="HAWSER_", env_ignore_empty=True)

    mysql_dsn: SecretStr
    mysql_password: SecretStr | None = None
    kafka: str = "127.0.0.1:9092"
    capture_url: str = "http://127.0.0.1:8083"
    backoff_max_seconds: float = Field(30, gt=0)
    log_level: AnyCase[Literal["debug", "info", "warning", "error"]] = "info"

    @model_validator(mode="after")
    def _insert_password(self) -> Self:
        """Percent-encodes `mysql_password` into the DSN. MySQL's random passwords have many characters that need it."""
        if self.mysql_password:
            password = quote(self.mysql_password.get_secret_value(), safe="")
            dsn = re.sub(r"//([^:@]*)(:[^@]*)?@", rf"//\1:{password}@", self.mysql_dsn.get_secret_value(), count=1)
            self.mysql_dsn = SecretStr(dsn)
        return self

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Orders the sources by precedence. `load` passes the TOML file's values as `init_settings`."""
        return env_settings, file_secret_settings, init_settings

    @classmethod
    def load(cls, config: Path | None) -> Self:
        """Reads the settings from every source. Raises InvalidInputError, with a line for each wrong setting."""
        try:
            values = tomllib.loads(config.read_text("utf-8-sig")) if config else {}
        except (OSError, ValueError) as error:
            raise InvalidInputError(f"Cannot read the settings in {config}: {error}") from None
        try:
            return cls(_secrets_dir=os.environ.get("HAWSER_SECRETS_DIR"), **{k.lower(): v for k, v in values.items()})
        except ValidationError as error:
            lines = [cls._explain(str(item["loc"][0]), item["type"], item["msg"]) for item in error.errors()]
            raise InvalidInputError("\n".join(lines)) from None

    @classmethod
    def _explain(cls, name: str, kind: str, message: str) -> str:
        if kind == "missing":
            return f'The setting "{name}" is missing. Set HAWSER_{name.upper()}, or put it in the file --config names.'
        if kind == "extra_forbidden":
            return f'There is no setting "{name}". {suggest(name, cls.model_fields)}'.strip()
        return f'The setting "{name}" is invalid: {message}.'


class ShipSettings(SiteSettings):
    """The settings of the ship client."""

    gateway_url: str = Field(pattern="^https://")
    ca_file: Path | None = None
    state_dir: Path = Path("/var/lib/hawser")
    kafka_dir: DirectoryPath | None = None
    compression: AnyCase[Compression] = "zstd"


class ShoreSettings(SiteSettings):
    """The settings of the shore's roles."""

    postgres_dsn: SecretStr
    postgres_owner_dsn: SecretStr | None = None
    temporal_address: str = "127.0.0.1:7233"
    temporal_namespace: str = "hawser"
    tls_cert_file: Path | None = None
    tls_key_file: Path | None = None
    listen_host: str = "127.0.0.1"
    gateway_port: int = 8443
    api_port: int = 8444
    health_port: int | None = None
    batches_per_second: float = Field(BATCHES_PER_SECOND, gt=0)
    drain_seconds: float = Field(0, ge=0, le=600)
    delivery_overdue_seconds: float = Field(86400, gt=0)
    otlp_endpoint: str | None = None
    temporal_ui_url: str | None = Field(None, pattern="^https?://")
    self_approval: bool = False
    counter_patterns: _CommaSeparated = counters.PATTERNS
    sensitive_patterns: _CommaSeparated = sensitive.PATTERNS
    sensitive_columns: _CommaSeparated = ()
    evidence_key: SecretStr = SecretStr("")
    silent_after_seconds: float = Field(3600, ge=1, le=10**9)
    sample_seconds: float = Field(30, ge=1, le=300)
    webhook_url: SecretStr | None = None
    alert_repeat_seconds: float = Field(4 * 3600, ge=1, le=10**8)

    @field_validator("evidence_key")
    @classmethod
    def _check_key_length(cls, keys: SecretStr) -> SecretStr:
        if any(len(key) < _MIN_KEY_CHARACTERS for key in keys.get_secret_value().split()):
            raise ValueError(f"a key needs {_MIN_KEY_CHARACTERS} random characters, as from `openssl rand -hex 32`")
        return keys

    @field_validator("webhook_url")
    @classmethod
    def _check_url_scheme(cls, url: SecretStr | None) -> SecretStr | None:
        if url and not url.get_secret_value().startswith(("http://", "https://")):
            raise ValueError("it must start with https:// or http://")
        return url

    @property
    def database_arguments(self) -> tuple[str, list[str]]:
        """The DSN and the evidence keys, which are the first arguments of `Database.open`."""
        return self.postgres_dsn.get_secret_value(), self.evidence_key.get_secret_value().split()
