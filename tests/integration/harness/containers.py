"""Builds the images, and runs them under podman. The tests have their own image stores and their own socket."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from hawser.sandbox.location import cache_folder
from hawser.sandbox.process import child_environment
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
    """Runs a command, asserts its exit status, and returns its standard output, or its standard error if it failed."""
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True, check=False, **options)
    assert status in (done.returncode, None), done.stdout + done.stderr
    return done.stderr if done.returncode else done.stdout


def succeeds(*command, env):
    return not subprocess.run(command, env=env, capture_output=True, check=False).returncode


def _store(folder):
    """Configures an image store in the folder, and returns the environment variable that selects it."""
    folder.mkdir(parents=True, exist_ok=True)
    settings = f'[storage]\ndriver = "overlay"\ngraphroot = "{folder}/graph"\nrunroot = "{folder}/run"\n'
    (folder / "storage.conf").write_text(settings)
    return {"CONTAINERS_STORAGE_CONF": str(folder / "storage.conf")}


def build(output):
    """Builds the images into `output`, with no Docker engine and no registry in reach."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        base = f"127.0.0.1:{closed.getsockname()[1]}/{BASE}"
        env = child_environment(_store(cache_folder() / "buildah") | {"DOCKER_HOST": f"unix://{output}/no.sock"})
        return run(sys.executable, "-m", "infra.release", "--base", base, "--output", output, env=env, cwd=INFRA.parent)


@contextmanager
def podman():
    """Runs a podman service, and yields the environment that points the container commands at it.

    Those commands are `podman`, `docker-compose` and the ship's script.
    """
    install_missing("podman", "runc")
    compose = fetch_programs("compose", ["docker-compose=5.5.1"]) / "bin"
    with TemporaryDirectory(prefix="hawser-") as name:
        (folder := Path(name)).joinpath("containers.conf").write_text(_SETTINGS.format(folder=folder))
        env = child_environment(_store(folder)) | {"CONTAINERS_CONF": f"{folder}/containers.conf"}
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
                        not any(
                            name in " ".join(process.info["cmdline"] or ())
                            for process in psutil.process_iter(["cmdline"])
                        )
                    )
                )
                run("umount", "--recursive", folder / "graph/overlay", status=None)
