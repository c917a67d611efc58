"""Settings: `HAWSER_*` variables, then the files in `HAWSER_SECRETS_DIR`, then the TOML file `HAWSER_CONFIG`."""

import os
import tomllib
from pathlib import Path
from typing import Literal, Self

from pydantic import DirectoryPath, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from hawser.core.errors import InvalidInputError, suggest
from hawser.core.rules import AnyCase
from hawser.core.wire import Compression


class SiteSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="HAWSER_", env_ignore_empty=True)

    mysql_dsn: SecretStr
    kafka: str = "127.0.0.1:9092"
    capture_url: str = "http://127.0.0.1:8083"
    backoff_max_seconds: float = Field(30, gt=0)
    log_level: AnyCase[Literal["debug", "info", "warning", "error"]] = "info"

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, file_secret_settings, init_settings

    @classmethod
    def load(cls, config: Path | None) -> Self:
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
    gateway_url: str = Field(pattern="^https://")
    ca_file: Path | None = None
    state_dir: Path = Path("/var/lib/hawser")
    kafka_dir: DirectoryPath | None = None
    compression: AnyCase[Compression] = "zstd"


class ShoreSettings(SiteSettings):
    postgres_dsn: SecretStr
    postgres_owner_dsn: SecretStr | None = None
    temporal_address: str = "127.0.0.1:7233"
    temporal_namespace: str = "hawser"
    tls_cert_file: Path | None = None
    tls_key_file: Path | None = None
    listen_host: str = "127.0.0.1"
    gateway_port: int = 8443
    api_port: int = 8444
    delivery_overdue_seconds: float = Field(86400, gt=0)
    otlp_endpoint: str | None = None
