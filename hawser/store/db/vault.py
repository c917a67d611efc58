"""Encrypts the data that PostgreSQL stores for rules with sensitive columns."""

from base64 import urlsafe_b64encode
from collections.abc import Sequence
from hashlib import sha256

from cryptography.fernet import Fernet, InvalidToken, MultiFernet

from hawser.core.base.errors import HawserError

_ENCRYPTED_PREFIX = b"\xc1\x01"
"""Marks an encrypted value. Neither MessagePack nor zstd starts with the first byte. The second is the format."""


class Vault:
    """Encrypts with the first of its secrets and decrypts with any of them, so that a secret can be rotated."""

    def __init__(self, secrets: Sequence[str] = ()) -> None:
        keys = [Fernet(urlsafe_b64encode(sha256(secret.encode()).digest())) for secret in secrets]
        self._keys = MultiFernet(keys) if keys else None

    def _require_keys(self) -> MultiFernet:
        if self._keys is None:
            raise HawserError("A rule has sensitive columns, but this role lacks the setting evidence_key. Set it.")
        return self._keys

    def encrypt(self, plain: bytes, sensitive: object) -> bytes:
        """Returns the bytes to store: encrypted if `sensitive` is truthy, and otherwise unchanged."""
        return _ENCRYPTED_PREFIX + self._require_keys().encrypt(plain) if sensitive else plain

    def decrypt(self, stored: bytes) -> bytes:
        """Returns the plain bytes of a stored value, whether or not it was encrypted."""
        if not stored.startswith(_ENCRYPTED_PREFIX):
            return stored
        try:
            return self._require_keys().decrypt(stored.removeprefix(_ENCRYPTED_PREFIX))
        except InvalidToken:
            raise HawserError("This was encrypted with another evidence_key. Add that one to the setting.") from None
