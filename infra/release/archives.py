"""Reads saved images, and writes them as OCI archives that also have the manifest.json of an older `docker load`."""

import gzip
import io
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Self

import orjson

_OCI = "application/vnd.oci.image"


def digest(blob: bytes) -> str:
    return f"sha256:{sha256(blob).hexdigest()}"


def _blob_path(blob: bytes) -> str:
    return f"blobs/{digest(blob).replace(':', '/')}"


def _descriptor(kind: str, blob: bytes) -> dict[str, object]:
    return {"mediaType": f"{_OCI}.{kind}", "digest": digest(blob), "size": len(blob)}


@dataclass(frozen=True)
class Image:
    """A container image in memory."""

    config: bytes
    layers: Sequence[bytes]
    """The layers, each compressed with gzip."""

    @classmethod
    def read(cls, saved: Path) -> Self:
        """Reads an archive that `docker save` has written."""
        with tarfile.open(saved) as archive:

            def read(name: str) -> bytes:
                return (archive.extractfile(name) or io.BytesIO()).read()

            (entry,) = orjson.loads(read("manifest.json"))
            # Docker compresses the layers only if it uses containerd's image store.
            layers = [
                layer if layer.startswith(b"\x1f\x8b") else gzip.compress(layer, 6, mtime=0)
                for layer in map(read, entry["Layers"])
            ]
            return cls(read(entry["Config"]), layers)

    @property
    def manifest(self) -> bytes:
        return orjson.dumps(
            {
                "schemaVersion": 2,
                "mediaType": f"{_OCI}.manifest.v1+json",
                "config": _descriptor("config.v1+json", self.config),
                "layers": [_descriptor("layer.v1.tar+gzip", layer) for layer in self.layers],
            }
        )

    def write(self, path: Path, name: str) -> None:
        names = {"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name}
        entry = _descriptor("manifest.v1+json", self.manifest) | {"annotations": names}
        for_docker = {
            "Config": _blob_path(self.config),
            "RepoTags": [name],
            "Layers": list(map(_blob_path, self.layers)),
        }
        files = {
            "oci-layout": orjson.dumps({"imageLayoutVersion": "1.0.0"}),
            "index.json": orjson.dumps({"schemaVersion": 2, "manifests": [entry]}),
            "manifest.json": orjson.dumps([for_docker]),
            **{_blob_path(blob): blob for blob in (self.manifest, self.config, *self.layers)},
        }
        with tarfile.open(path, "w") as archive:
            for file, content in files.items():
                member = tarfile.TarInfo(file)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
