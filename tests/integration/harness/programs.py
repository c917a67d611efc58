"""Programs that only the tests need: the machine's own, or else its distribution's."""

import shutil
import subprocess
import sys
from contextlib import suppress

from hawser.core.base.errors import HawserError
from hawser.sandbox.location import cache_folder
from infra.release.engines import install_missing


def chromium():
    """None stands for Playwright's own, which is fetched where no package may be installed."""
    # The headless shell does not draw the browser's own window, which takes more time than the console does.
    with suppress(HawserError):
        install_missing("chromium-headless-shell")
    if not (found := shutil.which("chromium-headless-shell") or shutil.which("chromium")):
        subprocess.run([sys.executable, "-m", "playwright", "install", "--only-shell", "chromium"], check=True)
    return found


def promtool():
    """Its package is only unpacked, which needs no root and starts no server."""
    folder = cache_folder() / "promtool"
    found = shutil.which("promtool") or folder / "usr/bin/promtool"
    if not shutil.which(found):
        (folder / "lists/partial").mkdir(parents=True, exist_ok=True)
        apt = ["apt-get", "-qq", f"-oDir::State::lists={folder}/lists", f"-oDir::Cache={folder}"]
        subprocess.run([*apt, "update"], check=False)
        # It has had a package of its own since Debian 13.
        if subprocess.call([*apt, "download", "promtool"], cwd=folder):
            subprocess.run([*apt, "download", "prometheus"], cwd=folder, check=True)
        subprocess.run(["dpkg-deb", "--extract", max(folder.glob("*.deb")), folder], check=True)
    return found
