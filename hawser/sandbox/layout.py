"""The layout of a sandbox: its sites and files, and the ports and secrets that stay the same across restarts."""

import secrets
import socket
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import orjson
from pydantic import BaseModel, JsonValue

from hawser.core.base.errors import HawserError, InvalidInputError

SHORE = "shore"
DATABASE = "fleet"
# These are below the range from which the kernel picks the ports of outgoing connections.
PORTS = range(10_000, 30_000)


class _LayoutFile(BaseModel):
    """The content of layout.json."""

    format: int = 1
    ships: int = 0
    ports: dict[str, int] = {}
    secrets: dict[str, str] = {}
    """Passwords, codes and the token, and notes of the set-up steps that are done."""
    mysql_options: list[str] = []
    mysql_series: dict[str, str] = {}
    """MySQL's release series, such as 8.4, by site. The key "" stands for all other sites."""


class Layout:
    """Knows where a sandbox's files are, and allocates its ports and secrets, which it stores in layout.json."""

    def __init__(self, folder: Path, ports: range = PORTS) -> None:
        self.folder = folder
        self._ports = ports
        self.file = folder / "layout.json"
        self.description_file = folder / "sandbox.json"
        self.demo_rules_file = folder / "demo-rules.yaml"
        self.ca_file = folder / "tls" / "ca.pem"
        self._lock = threading.RLock()
        self.reload()

    def reload(self) -> None:
        self._saved = _LayoutFile.model_validate_json(self.file.read_bytes()) if self.file.exists() else _LayoutFile()

    def _save(self) -> None:
        write_private(self.file, self._saved.model_dump_json(indent=2))

    def require_sandbox(self) -> None:
        if not self._saved.ships:
            raise HawserError(f"There is no sandbox in {self.folder}. Run: hawser sandbox up")

    @property
    def ships(self) -> list[str]:
        return [f"ship-{number}" for number in range(1, self._saved.ships + 1)]

    @property
    def sites(self) -> list[str]:
        return [SHORE, *self.ships] if self.ships else []

    @property
    def mysql_options(self) -> list[str]:
        return self._saved.mysql_options

    def mysql_series(self, site: str) -> str:
        return self._saved.mysql_series.get(site) or self._saved.mysql_series.get("", "8.0")

    def ensure_ships(self, ships: int, mysql_options: Sequence[str] = (), mysql_series: Mapping[str, str] = {}) -> None:
        """Raises the number of ships to at least `ships`, which creates the sandbox if there is none.

        MySQL's options, each as NAME=VALUE, and its release series are fixed when the sandbox is first made.
        """
        if not self._saved.ships:
            self._saved.mysql_options, self._saved.mysql_series = list(mysql_options), dict(mysql_series)
        elif list(mysql_options) not in ([], self.mysql_options) or any(
            self.mysql_series(site) != series for site, series in mysql_series.items()
        ):
            raise InvalidInputError(
                "MySQL's release and options are fixed when a sandbox is first made. "
                "To start again: hawser sandbox down --wipe"
            )
        self._saved.ships = max(self._saved.ships, ships)
        self._save()

    def port(self, name: str) -> int:
        """Returns the port with this name. The first call allocates a free one."""
        with self._lock:
            while name not in self._saved.ports:
                port = secrets.choice(self._ports)
                if port not in self._saved.ports.values() and _is_free(port):
                    self._saved.ports[name] = port
                    self._save()
            return self._saved.ports[name]

    def stored_value(self, name: str) -> str | None:
        return self._saved.secrets.get(name)

    def store_values(self, values: dict[str, str]) -> None:
        with self._lock:
            self._saved.secrets |= values
            self._save()

    def secret(self, name: str) -> str:
        """Returns the secret with this name. The first call generates it."""
        with self._lock:
            if not self.stored_value(name):
                self.store_values({name: secrets.token_hex(12)})
            return self._saved.secrets[name]

    def config(self, site: str) -> Path:
        """Returns the path of a site's settings file."""
        return self.folder / site / "hawser.toml"

    def url(self, name: str) -> str:
        return f"https://127.0.0.1:{self.port(name)}"

    def postgres_dsn(self, user: str, database: str = "hawser") -> str:
        return (
            f"postgresql://{user}:{self.secret(f'postgres/{user}')}@127.0.0.1:{self.port('shore/postgres')}/{database}"
        )

    def mysql_account(self, site: str, user: str = "app") -> dict[str, JsonValue]:
        return {
            "host": "127.0.0.1",
            "port": self.port(f"{site}/mysql"),
            "user": user,
            "password": self.secret(f"{site}/{user}"),
            "database": DATABASE,
        }

    def description(self) -> dict[str, JsonValue]:
        """Returns the sandbox's addresses and accounts, for users and for the `hawser` command."""
        return {
            "api_url": self.url("shore/api"),
            "gateway_url": self.url("shore/gateway"),
            "ca_file": str(self.ca_file),
            "token": self.stored_value("token"),
            "temporal_address": f"127.0.0.1:{self.port('shore/temporal')}",
            "temporal_namespace": "default",
            "temporal_ui_url": f"http://127.0.0.1:{self.port('shore/temporal/ui')}",
            "postgres_dsn": self.postgres_dsn("hawser_owner"),
            "sites": {site: {"mysql": self.mysql_account(site)} for site in self.sites},
        }

    def write_description(self) -> None:
        write_private(self.description_file, orjson.dumps(self.description(), option=orjson.OPT_INDENT_2).decode())


def write_private(path: Path, text: str) -> None:
    """Writes a file atomically, so that only its owner can read it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".new")
    draft.touch(0o600)
    draft.write_text(text, "utf-8")
    draft.replace(path)


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True
