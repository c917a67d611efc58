"""Encrypts what PostgreSQL keeps of sensitive columns."""

from base64 import urlsafe_b64encode
from collections.abc import Sequence
from hashlib import sha256

from cryptography.fernet import Fernet, InvalidToken, MultiFernet

from hawser.core.base.errors import HawserError

# Neither MessagePack nor zstd starts with the first byte. The second is the format.
_SEALED = b"\xc1\x01"


class Vault:
    def __init__(self, secrets: Sequence[str] = ()) -> None:
        """The first secret seals, and any of them opens."""
        keys = [Fernet(urlsafe_b64encode(sha256(secret.encode()).digest())) for secret in secrets]
        self._keys = MultiFernet(keys) if keys else None

    def _require(self) -> MultiFernet:
        if self._keys is None:
            raise HawserError("A rule has sensitive columns, but this role lacks the setting evidence_key. Set it.")
        return self._keys

    def encrypt(self, plain: bytes, sensitive: object) -> bytes:
        return _SEALED + self._require().encrypt(plain) if sensitive else plain

    def decrypt(self, stored: bytes) -> bytes:
        if not stored.startswith(_SEALED):
            return stored
        try:
            return self._require().decrypt(stored.removeprefix(_SEALED))
        except InvalidToken:
            raise HawserError("This was encrypted with another evidence_key. Add that one to the setting.") from None
