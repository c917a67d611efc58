"""Writes the files of a release: the images with their digests, and the ship's offline bundle."""

import shutil
import tarfile
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from hawser import __version__
from infra.release.archives import Image, digest
from infra.release.images import INFRA

_PURPOSES = {
    "hawser-ship.oci.tar": "the ship client",
    "hawser-cdc.oci.tar": "Kafka and the capture, with Java",
    "compose.yaml": "the three containers",
    "images.env": "the images' digests",
    "settings.env": "to fill in",
    "hawser-ship.sh": "installs, upgrades and uninstalls",
}


def write_images(images: Mapping[str, Image], folder: Path) -> None:
    """Writes each image's archive, and images.env with two digests for each.

    Docker's older store forgets the digest of an image that it loads, and knows the image only by the digest of its
    configuration.
    """
    lines = []
    for name, image in images.items():
        # The tag is unique to this image, or loading the next release would move the tag away from it.
        tag = f"{__version__}-{sha256(image.manifest).hexdigest()[:12]}"
        image.write(folder / f"hawser-{name}.oci.tar", f"localhost/hawser-{name}:{tag}")
        lines += [f"HAWSER_{name.upper()}_IMAGE=localhost/hawser-{name}@{digest(image.manifest)}\n"]
        lines += [f"HAWSER_{name.upper()}_ID={digest(image.config)}\n"]
    (folder / "images.env").write_text("".join(lines))


def write_helm_values(images: Mapping[str, Image], folder: Path) -> None:
    lines = (f"  {name}: {{digest: '{digest(images[name].manifest)}'}}\n" for name in ("shore", "cdc"))
    (folder / "images.yaml").write_text("images:\n" + "".join(lines))


def write_bundle(images: Mapping[str, Image], folder: Path) -> Path:
    """Writes the ship's bundle, a tar file with all that an offline installation needs, and returns its path."""
    name = f"hawser-ship-{__version__}"
    with TemporaryDirectory(prefix="hawser-bundle-") as scratch:
        parts = shutil.copytree(INFRA / "ship", Path(scratch, name))
        write_images({target: images[target] for target in ("ship", "cdc")}, parts)
        sizes = (f"{(parts / part).stat().st_size:>12,}  {part:20} {what}\n" for part, what in _PURPOSES.items())
        (parts / "SIZES").write_text(f"{'BYTES':>12}  {'PART':20} IS\n{''.join(sizes)}")
        sums = (f"{sha256((parts / part).read_bytes()).hexdigest()}  {part}\n" for part in (*_PURPOSES, "SIZES"))
        (parts / "SHA256SUMS").write_text("".join(sums))
        with tarfile.open(bundle := folder / f"{name}.tar", "w") as archive:
            archive.add(parts, name, filter=_owned_by_root)
    return bundle


def _owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "root", "root"
    return member
