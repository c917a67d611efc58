"""Installs Hawser on the sandbox's servers, with the commands that a user runs on real ones."""

import asyncio
import ssl
import subprocess
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import asyncpg
import httpx
import orjson
import pymysql
import trustme
from pymysql.constants import CLIENT

from hawser.core.base.errors import HawserError
from hawser.core.link.protocol import OFFLINE_AFTER_SECONDS
from hawser.sandbox.layout import DATABASE, SHORE, Layout, write_private
from hawser.sandbox.process import child_environment
from hawser.sandbox.servers import HAWSER, HAWSER_SHIP


def run_json(layout: Layout, command: Sequence[str | Path]) -> Any:
    """Runs a `hawser` or `hawser-ship` command with `--json`, and returns its parsed output."""
    variables = child_environment({"HAWSER_SANDBOX": str(layout.folder)})
    done = subprocess.run([*command, "--json"], env=variables, capture_output=True, text=True, check=False)
    if done.returncode:
        raise HawserError(f"`{' '.join(map(str, command[4:]))}` failed:\n{done.stdout}{done.stderr}")
    return orjson.loads(done.stdout)


def list_nodes(layout: Layout) -> Any:
    """Returns what `hawser nodes list --json` prints, without the second that a new Python process would take."""
    try:
        response = httpx.get(
            f"{layout.url('shore/api')}/v1/nodes",
            headers={"authorization": f"Bearer {layout.secret('token')}"},
            verify=ssl.create_default_context(cafile=layout.ca_file),
            trust_env=False,
            timeout=120,
        )
    except httpx.HTTPError as error:
        raise HawserError(f"The sandbox's operator API does not answer: {error}") from None
    if not response.is_success:
        raise HawserError(f"The sandbox's operator API did not list the nodes: {response.text}")
    return response.json()


@cache
def _mysql_tls() -> ssl.SSLContext:
    """Returns a TLS context that verifies nothing.

    PyMySQL's default context verifies nothing either, but it loads the machine's certificates for each connection.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def connect_mysql(layout: Layout, site: str, user: str = "app") -> "pymysql.Connection[Any]":
    account: dict[str, Any] = layout.mysql_account(site, user)
    # The application's account signs in without TLS, and a handshake costs more than most statements.
    account |= {"ssl_disabled": True} if user == "app" else {"ssl": _mysql_tls()}
    return pymysql.connect(**account, autocommit=True, client_flag=CLIENT.MULTI_STATEMENTS, max_allowed_packet=1 << 30)


def make_certificates(layout: Layout) -> None:
    if not layout.ca_file.exists():
        authority = trustme.CA(organization_name="Hawser sandbox")
        server = authority.issue_cert("127.0.0.1", "localhost").private_key_and_cert_chain_pem
        write_private(layout.ca_file.with_name("server.pem"), server.bytes().decode())
        write_private(layout.ca_file, authority.cert_pem.bytes().decode())


def create_mysql_accounts(layout: Layout, site: str) -> None:
    """Runs the SQL of `hawser grants` on a site, once, and stores the passwords that MySQL generates."""
    if layout.stored_value(f"{site}/hawser"):
        return
    kind = "shore" if site == SHORE else "ship"
    sql = run_json(layout, [*HAWSER, "grants", "--site", kind, "--database", DATABASE])["sql"]
    passwords: dict[str, str] = {}
    with connect_mysql(layout, site, "root") as root, root.cursor() as cursor:
        cursor.execute(f"DROP USER IF EXISTS hawser, hawser_capture; {sql}")
        while cursor.nextset():
            passwords |= {f"{site}/{row[0]}": row[2] for row in cursor.fetchall()}
    layout.store_values(passwords)


def _write_settings(layout: Layout, site: str, site_settings: Mapping[str, str | int]) -> None:
    """Writes a site's settings file, unless it exists."""
    if layout.config(site).exists():
        return
    password = quote(layout.secret(f"{site}/hawser"), safe="")
    settings = {
        "mysql_dsn": f"mysql://hawser:{password}@127.0.0.1:{layout.port(f'{site}/mysql')}",
        "kafka": f"127.0.0.1:{layout.port(f'{site}/kafka')}",
        "capture_url": f"http://127.0.0.1:{layout.port(f'{site}/capture')}",
        # The default of half a minute is too long for someone who is watching a sandbox.
        "backoff_max_seconds": 1,
        **site_settings,
    }
    write_private(
        layout.config(site), "".join(f"{name} = {orjson.dumps(value).decode()}\n" for name, value in settings.items())
    )


async def _create_database(layout: Layout) -> None:
    connection = await asyncpg.connect(layout.postgres_dsn("postgres", "postgres"))
    try:
        if not await connection.fetchval("SELECT true FROM pg_database WHERE datname = 'hawser'"):
            for role in ("hawser_owner", "hawser"):
                password = layout.secret(f"postgres/{role}")
                await connection.execute(f"DROP ROLE IF EXISTS {role}; CREATE ROLE {role} LOGIN PASSWORD '{password}'")
            await connection.execute("CREATE DATABASE hawser OWNER hawser_owner")
    finally:
        await connection.close()


def initialise_shore(layout: Layout) -> None:
    """Creates the shore's database and settings if they are missing, and runs `hawser shore init`."""
    asyncio.run(_create_database(layout))
    certificate = str(layout.ca_file.with_name("server.pem"))
    settings: dict[str, str | int] = {
        "postgres_dsn": layout.postgres_dsn("hawser"),
        "postgres_owner_dsn": layout.postgres_dsn("hawser_owner"),
        "temporal_address": f"127.0.0.1:{layout.port('shore/temporal')}",
        "temporal_namespace": "default",
        "tls_cert_file": certificate,
        "tls_key_file": certificate,
        "gateway_port": layout.port("shore/gateway"),
        "api_port": layout.port("shore/api"),
        "temporal_ui_url": str(layout.description()["temporal_ui_url"]),
        "evidence_key": layout.secret("evidence") + layout.secret("evidence/2"),
        "self_approval": True,
        "silent_after_seconds": OFFLINE_AFTER_SECONDS,
        "sample_seconds": 10,
    }
    _write_settings(layout, SHORE, settings)
    renew = [] if layout.stored_value("token") else ["--new-token"]
    if token := run_json(layout, [*HAWSER, "shore", "init", "--config", layout.config(SHORE), *renew])["token"]:
        layout.store_values({"token": token})


def add_ships(layout: Layout) -> None:
    """Adds the new ships on the shore one after another, so that their key offsets are in the order of their names."""
    for ship in layout.ships:
        if not layout.stored_value(f"{ship}/code"):
            layout.store_values({f"{ship}/code": run_json(layout, [*HAWSER, "nodes", "add", ship])["code"]})


def enrol(layout: Layout, ship: str) -> None:
    """Writes the settings of a ship that has been added, and enrols it. Steps that were done before are skipped."""
    site_settings = {"gateway_url": layout.url(f"{ship}/link"), "ca_file": str(layout.ca_file)}
    _write_settings(layout, ship, site_settings | {"state_dir": str(layout.folder / ship / "client")})
    if not layout.stored_value(f"{ship}/enrolled"):
        run_json(layout, [*HAWSER_SHIP, "enroll", layout.secret(f"{ship}/code"), "--config", layout.config(ship)])
        layout.store_values({f"{ship}/enrolled": "yes"})


def run_doctor(layout: Layout, site: str) -> None:
    """Runs `doctor` on a site, unless the site has passed it before."""
    if not layout.stored_value(f"{site}/examined"):
        run_json(layout, [*(HAWSER if site == SHORE else HAWSER_SHIP), "doctor", "--config", layout.config(site)])
        layout.store_values({f"{site}/examined": "yes"})
