"""A new user installs from `./dev images`: the shore with Compose, and a ship from its bundle, on empty servers."""

import gzip
import io
import json
import re
import shutil
import signal
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest
import trustme

from hawser.core.rules.capabilities import CLIENT_LEVEL
from hawser.sandbox.sandbox import Sandbox
from infra.release.archives import Image, digest
from infra.release.bundle import write_bundle
from infra.release.images import INFRA
from tests.integration.harness import containers
from tests.integration.harness.containers import run
from tests.integration.harness.world import BOTH, SHIP, SHORE, World, eventually

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]
PACKAGES = "usr/local/lib/python3.11/dist-packages"
SERVERS = ("shore/mysql", "ship-1/mysql", "shore/postgres", "shore/temporal")
ADDITIVE_MIGRATION = f"""
CREATE TABLE novelty (n);
UPDATE facts SET body = json_set(body, '$.version', {CLIENT_LEVEL + 1}) WHERE name = 'Format';
"""


@pytest.fixture
def engine():
    """The environment that points container commands at the test's own podman."""
    with containers.podman() as variables:
        yield variables


@pytest.fixture
def bare(tmp_path):
    """A `World` on two MySQL servers that have never seen Hawser.

    The sandbox's PostgreSQL and Temporal stand in for their container images.
    """
    fleet = Sandbox(tmp_path / "servers")
    fleet.layout.ensure_ships(1)
    try:
        for name in SERVERS:
            fleet.start(name)
        yield World(fleet, tmp_path)
    finally:
        for name in SERVERS:
            fleet.process(name).stop(signal.SIGINT if name.endswith("postgres") else signal.SIGKILL)


def unpack(archive, folder):
    """Unpacks a bundle into the folder, and returns the path of its top folder."""
    with tarfile.open(archive) as opened:
        opened.extractall(folder)
        return folder / opened.getnames()[0]


def later_release(dist, folder, migration, crashes=False):
    """Returns an unpacked bundle whose client has one more migration, and with `crashes` also exits when it runs."""
    files = {f"{PACKAGES}/ship_agent/storage/migrations/{CLIENT_LEVEL + 1:04}_later.sql": migration}
    if crashes:
        files["usr/bin/hawser-ship"] = (
            "#!/usr/bin/python3\nimport sys\nfrom ship_agent import commands, recovery\n"
            "recovery.serve = lambda *_: sys.exit('This release is broken.')\ncommands.main()\n"
        )
    with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(text), 0o755
            archive.addfile(member, io.BytesIO(text.encode()))
    ship, cdc = (Image.read(dist / f"hawser-{name}.oci.tar") for name in ("ship", "cdc"))
    config = json.loads(ship.config)
    config["rootfs"]["diff_ids"].append(digest(layer.getvalue()))
    config["history"].append({"created": config["created"]})
    ship = Image(json.dumps(config).encode(), [*ship.layers, gzip.compress(layer.getvalue())])
    folder.mkdir()
    return unpack(write_bundle({"ship": ship, "cdc": cdc}, folder), folder)


def fill_in(example, values):
    """Returns an example settings file with the values filled in, as Notepad saves it: with a BOM and CRLF."""
    text = example.read_text()
    for name, value in values.items():
        text, replaced = re.subn(f"(?m)^{name}=.*", lambda _, line=f"{name}='{value}'": line, text)
        assert replaced == 1, name
    return ("\ufeff" + text).replace("\n", "\r\n").encode()


def site_settings(world, site, grants):
    """Runs the SQL `grants` on the site, and returns its settings: the generated passwords, and the ports."""
    passwords, port = {}, world.layout.port
    with world.cursor(site, "root") as cursor:
        cursor.execute(grants)
        while cursor.nextset():
            passwords |= {row[0]: row[2] for row in cursor.fetchall()}
    values = {"HAWSER_MYSQL_PASSWORD": passwords["hawser"], "HAWSER_CAPTURE_PASSWORD": passwords["hawser_capture"]}
    return values | {
        f"HAWSER_{service.upper()}_PORT": port(f"{site}/{service}")
        for service in ("mysql", "kafka", "controller", "connect")
    }


class Shore:
    """A shore that is configured for Compose as a user would do it, with its images loaded."""

    def __init__(self, world, dist, engine, authority):
        self._engine, self.folder, port = (
            engine,
            shutil.copytree(INFRA / "compose", world.folder / "shore"),
            world.layout.port,
        )
        for name in ("shore", "cdc"):
            run("podman", "load", "--input", dist / f"hawser-{name}.oci.tar", env=engine)
        values = site_settings(world, SHORE, world.hawser("grants"))
        values |= {
            f"POSTGRES_{account}_PASSWORD": account.lower() for account in ("ADMIN", "OWNER", "HAWSER", "TEMPORAL")
        }
        values |= {f"{service.upper()}_PORT": port(f"shore/{service}") for service in ("postgres", "temporal")}
        values |= {f"HAWSER_{role.upper()}_PORT": port(f"shore/{role}") for role in ("gateway", "api")}
        values |= {f"{role}_HEALTH_PORT": port(role) for role in ("GATEWAY", "API", "WORKER")}
        settings = fill_in(self.folder / "settings.env", values | {"HAWSER_EVIDENCE_KEY": "k" * 32})
        (self.folder / ".env").write_bytes(settings + (dist / "images.env").read_bytes())
        (self.folder / "hawser.env").write_text("HAWSER_LISTEN_HOST=127.0.0.1\nHAWSER_SELF_APPROVAL=true\n")
        (self.folder / "tls").mkdir()
        certificate = authority.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(self.folder / "tls/tls.crt")
        certificate.private_key_pem.write_to_path(self.folder / "tls/tls.key")
        psql = [world.fleet.tools.shore_bin / "psql", world.layout.postgres_dsn("postgres", "postgres")]
        run(
            *psql,
            "--set=ON_ERROR_STOP=1",
            "--file",
            self.folder / "postgres.sql",
            env={k: str(v) for k, v in values.items()},
        )

    def compose(self, *arguments, status=0):
        return run("docker-compose", *arguments, cwd=self.folder, env=self._engine, status=status)


def test_the_images_are_small_and_have_no_root_no_shell_and_no_secret(dist):
    assert (dist / "hawser-ship.oci.tar").stat().st_size <= 30 << 20
    for name in ("ship", "shore", "cdc"):
        image = Image.read(dist / f"hawser-{name}.oci.tar")
        config = json.loads(image.config)["config"]
        assert (config["User"], config["Healthcheck"]["Test"][0]) == ("65532:65532", "CMD")
        assert f"hawser-{name}@{digest(image.manifest)}" in (dist / "images.env").read_text()
        (layer,) = image.layers
        with tarfile.open(fileobj=io.BytesIO(layer)) as archive:
            files = {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}
        assert [path for path in files if Path(path).name in ("sh", "bash", "pip", "javac", "shadow")] == []
        assert [path for path, content in files.items() if re.search(rb"PRIVATE KEY-----\s+[\w+/]{40}", content)] == []
        assert any("temporalio" in path for path in files) == (name == "shore")


def test_ac_017_a_shore_and_a_ship_are_installed_and_the_ship_is_upgraded_with_a_backlog_waiting(dist, engine, bare):
    world, home, authority = bare, bare.folder / "船 home", trustme.CA()
    bundle = unpack(next(dist.glob("hawser-ship-*.tar")), world.folder / "stick")
    authority.cert_pem.write_to_path(ca_file := world.folder / "ca.pem")

    def script(*arguments, of=home, status=0):
        return run("sh", of / "hawser-ship.sh", *arguments, env=engine | {"HAWSER_HOME": str(home)}, status=status)

    def podman(*arguments, status=0):
        return run("podman", *arguments, env=engine, status=status)

    def client():
        return json.loads(podman("inspect", "hawser-ship-client-1"))[0]

    def state_format():
        with closing(sqlite3.connect(f"file:{home}/data/client/state.sqlite?mode=ro", uri=True)) as state:
            return state.execute("PRAGMA user_version").fetchone()[0]

    def status():
        return json.loads(podman("exec", "hawser-ship-client-1", "hawser-ship", "status", "--json"))

    # Install a damaged bundle, and then an intact one. No shore exists yet.
    assert re.search(r"[\d,]{9,}  hawser-cdc.oci.tar", script("verify", of=bundle))
    with TemporaryDirectory() as folder:
        damaged = shutil.copytree(bundle, Path(folder, "bundle"))
        with (damaged / "hawser-cdc.oci.tar").open("r+b") as file:
            file.truncate(1 << 20)
        assert "hawser-cdc.oci.tar does not match" in script("install", bundle / "settings.env", of=damaged, status=1)
    assert (home.exists(), podman("images", "--quiet")) == (False, "")
    assert "HAWSER_CAPTURE_PASSWORD" in script("install", bundle / "settings.env", of=bundle, status=None)
    values = site_settings(world, SHIP, script("grants", "--database", "fleet", of=bundle))
    values["HAWSER_GATEWAY_URL"] = world.layout.url("shore/gateway")
    (settings := world.folder / "settings.env").write_bytes(fill_in(bundle / "settings.env", values))
    assert "enroll CODE" in script("install", settings, ca_file, of=bundle)

    shore = Shore(world, dist, engine, authority)
    services = json.loads(shore.compose("config", "--format=json"))["services"]
    assert [name for name, service in services.items() if not re.search(r"@sha256:\w{64}$", service["image"])] == []
    token = json.loads(shore.compose("run", "--rm", "--no-deps", "-T", "init", "shore", "init", "--json"))["token"]
    shore.compose("up", "--detach", "--no-deps", "kafka", "capture", "gateway", "api", "worker")
    world.env |= {"HAWSER_URL": world.layout.url("shore/api"), "HAWSER_TOKEN": token}
    world.env |= {"HAWSER_CA_FILE": str(ca_file), "no_proxy": "127.0.0.1"}

    def await_health(image, *names):
        _, *command = json.loads(Image.read(dist / f"hawser-{image}.oci.tar").config)["config"]["Healthcheck"]["Test"]
        for name in names:
            check = ["podman", "exec", f"hawser-{name}-1", *command]
            eventually(lambda check=check: containers.succeeds(*check, env=engine), 300)

    await_health("cdc", "shore-kafka", "shore-capture", "ship-kafka", "ship-capture")
    await_health("shore", "shore-gateway", "shore-api", "shore-worker")
    assert "up to date" in shore.compose("exec", "-T", "api", "hawser", "shore", "init")
    assert "The shore refused" in script("enroll", "0" * 32, status=1)
    assert not any(line.startswith("client") for line in script("status", status=1).splitlines())
    assert "Enrolled as ship-1" in script("enroll", world.json("nodes", "add", SHIP)["code"])
    eventually(lambda: world.node()["online"])
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY, name VARCHAR(20) CHARACTER SET gbk)", **BOTH)
    world.count_effects()
    world.write("INSERT INTO x_t VALUES (-1, '船')")
    world.sql(SHORE, "INSERT INTO x_t VALUES (-2, '岸')")
    world.assert_equal()
    assert world.count() == 2
    assert "knows this ship as ship-1" in script("doctor")
    assert "Temporal has the namespace hawser" in shore.compose("exec", "-T", "api", "hawser", "doctor")

    for name in ("kafka", "capture", "client"):
        (container,) = json.loads(podman("inspect", f"hawser-ship-{name}-1"))
        process, limits = psutil.Process(container["State"]["Pid"]), container["HostConfig"]
        assert (process.uids().real, limits["ReadonlyRootfs"], limits["Memory"] > 0, limits["CpuQuota"] > 0) == (
            65532,
            True,
            True,
            True,
        )
        addresses = {
            connection.laddr.ip.removeprefix("::ffff:")
            for connection in process.net_connections()
            if connection.status == "LISTEN"
        }
        assert addresses == (set() if name == "client" else {"127.0.0.1"})

    shore.compose("stop", "gateway")
    world.fill("x_t", "n, 'waiting'", 1000)
    eventually(lambda: status()["pending_events"] == 1000)
    first, before = client()["Image"], status()

    def assert_nothing_is_lost():
        eventually(
            lambda: containers.succeeds("podman", "exec", "hawser-ship-client-1", "hawser-ship", "health", env=engine),
            300,
        )
        kept = ("node", "epoch", "checkpoint", "pending_events")
        assert [status()[name] for name in kept] == [before[name] for name in kept]

    destructive = later_release(dist, world.folder / "destructive", "DROP TABLE outbox; DROP TABLE flows;")
    assert "cannot work on a copy" in script("upgrade", of=destructive, status=1)
    assert (client()["Image"], state_format()) == (first, CLIENT_LEVEL)
    assert_nothing_is_lost()
    crashing = later_release(dist, world.folder / "crashing", ADDITIVE_MIGRATION, crashes=True)
    assert "has been started again" in script("upgrade", of=crashing, status=1)
    assert (client()["Image"], state_format()) == (first, CLIENT_LEVEL + 1)
    assert_nothing_is_lost()
    assert "no earlier release" in script("rollback", status=1)

    script("upgrade", of=later_release(dist, world.folder / "good", ADDITIVE_MIGRATION))
    assert client()["Image"] != first
    assert_nothing_is_lost()
    script("rollback")
    assert client()["Image"] == first
    assert re.search(r"(?s)client +Up .*1,000 changes", script("status"))

    script("uninstall")
    assert "hawser-ship" not in podman("ps", "--all") + podman("images")
    world.write("INSERT INTO x_t VALUES (1000, 'meanwhile')")
    script("install", of=bundle)
    podman("start", "hawser-shore-gateway-1")
    world.hawser("wait", "--timeout", 300)
    world.assert_equal()
    assert world.effects() == [("insert", id) for id in range(-1, 1001)]
    script("uninstall", "--purge")
    assert [path for path in home.rglob("*") if not path.is_dir()] == []


def test_the_namespace_script_creates_a_temporal_namespace_that_doctor_accepts(fleet):
    env = {
        "PATH": f"{fleet.tools.shore_bin}:/usr/bin:/bin",
        "HAWSER_TEMPORAL_NAMESPACE": f"made-{id(fleet)}",
        "HOME": str(fleet.layout.folder),
    }
    run("sh", INFRA / "temporal/namespace.sh", "--address", fleet.layout.description()["temporal_address"], env=env)
    output = World(fleet, None).hawser("doctor", env=env)
    assert f"Temporal has the namespace made-{id(fleet)}" in output
