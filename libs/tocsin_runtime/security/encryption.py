"""The per-service data key, used to encrypt secrets and to compute keyed hashes.

The data key is stored encrypted with TOCSIN_SECRET_KEY, so rotating TOCSIN_SECRET_KEY rewrites only one row.
"""

import base64
import hmac
import secrets
from hashlib import blake2b
from typing import Self

from cryptography.fernet import Fernet, InvalidToken, MultiFernet

from tocsin_runtime.database.queries import Queries
from tocsin_runtime.settings import ConfigurationError, Settings


def _build_cipher(key: bytes) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(hmac.digest(key, b"encryption", "sha256")))


class Vault:
    def __init__(self, key: bytes) -> None:
        self._key = key
        self._cipher = _build_cipher(key)

    @classmethod
    async def open(cls, db: Queries, settings: Settings) -> Self:
        master_cipher = MultiFernet([_build_cipher(key) for key in settings.secret_keys])
        new_key = master_cipher.encrypt(secrets.token_bytes(32))
        await db.execute(
            "INSERT INTO data_key (id, encrypted_key) VALUES (1, $1) ON CONFLICT DO NOTHING", new_key
        )
        encrypted_key = await db.fetchval("SELECT encrypted_key FROM data_key")
        try:
            key = master_cipher.decrypt(encrypted_key)
        except InvalidToken:
            raise ConfigurationError(
                "TOCSIN_SECRET_KEY is not the key that this database was set up with; "
                "to change keys, put the previous key in TOCSIN_OLD_SECRET_KEYS"
            ) from None
        if settings.old_secret_keys:
            await db.execute("UPDATE data_key SET encrypted_key = $1", master_cipher.rotate(encrypted_key))
        return cls(key)

    def encrypt(self, secret: bytes) -> bytes:
        return self._cipher.encrypt(secret)

    def decrypt(self, ciphertext: bytes) -> bytes:
        return self._cipher.decrypt(ciphertext)

    def hash(self, *parts: str, size: int = 16) -> bytes:
        """Return a keyed hash of `parts`, to pseudonymize a recipient or address, or to derive a secret."""
        return blake2b("\0".join(parts).encode(), key=self._key, digest_size=size).digest()
