"""Builds the images, and runs them under podman with stores and a socket of the tests' own."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from hawser.sandbox.location import cache_folder
from hawser.sandbox.process import environment
from hawser.sandbox.toolchain import fetch_programs
from infra.release.engines import install_missing
from infra.release.images import BASE, INFRA
from tests.integration.harness.world import eventually

# Podman's defaults want systemd, and higher limits than a container or a small virtual machine grants.
_SETTINGS = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
exit_command_delay = 10
tmp_dir = "{folder}/podman"
"""


def run(*command, env=None, status=0, **options):
    """Gives what it printed, or if it was to fail, what it complained."""
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True, check=False, **options)
    assert status in (done.returncode, None), done.stdout + done.stderr
    return done.stderr if done.returncode else done.stdout


def succeeds(*command, env):
    return not subprocess.run(command, env=env, capture_output=True, check=False).returncode


def _store(folder):
    folder.mkdir(parents=True, exist_ok=True)
    settings = f'[storage]\ndriver = "overlay"\ngraphroot = "{folder}/graph"\nrunroot = "{folder}/run"\n'
    (folder / "storage.conf").write_text(settings)
    return {"CONTAINERS_STORAGE_CONF": str(folder / "storage.conf")}


def build(output):
    """No Docker engine answers, and no registry."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        base = f"127.0.0.1:{closed.getsockname()[1]}/{BASE}"
        env = environment(_store(cache_folder() / "buildah") | {"DOCKER_HOST": f"unix://{output}/no.sock"})
        return run(sys.executable, "-m", "infra.release", "--base", base, "--output", output, env=env, cwd=INFRA.parent)


@contextmanager
def podman():
    """Gives the variables that lead `podman`, `docker-compose` and the ship's script to it."""
    install_missing("podman", "runc")
    compose = fetch_programs("compose", ["docker-compose=5.5.1"]) / "bin"
    with TemporaryDirectory(prefix="hawser-") as name:
        (folder := Path(name)).joinpath("containers.conf").write_text(_SETTINGS.format(folder=folder))
        env = environment(_store(folder)) | {"CONTAINERS_CONF": f"{folder}/containers.conf"}
        env |= {"DOCKER_HOST": f"unix://{folder}/podman.sock", "PATH": f"{compose}{os.pathsep}{env['PATH']}"}
        env |= {"HAWSER_ENGINE": "podman", "HAWSER_COMPOSE": "docker-compose"}
        with subprocess.Popen(["podman", "system", "service", "--time=0", env["DOCKER_HOST"]], env=env) as service:
            try:
                eventually((folder / "podman.sock").exists)
                yield env
            finally:
                for container in run("podman", "ps", "--all", "--format={{.Names}}", env=env).split():
                    print(f"The end of the log of {container}:", flush=True)
                    subprocess.run(["podman", "logs", "--tail=30", container], env=env, check=False)
                run("podman", "rm", "--all", "--force", "--time=0", env=env, status=None)
                service.terminate()
                service.wait()
                # Each container's monitor runs podman once more, which mounts the store again.
                eventually(
                    lambda: (
                        not any(name in " ".join(it.info["cmdline"] or ()) for it in psutil.process_iter(["cmdline"]))
                    )
                )
                run("umount", "--recursive", folder / "graph/overlay", status=None)
