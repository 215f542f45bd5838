"""The unsaved state of an editor, which its form carries in a hidden input."""

import json
import zlib
from dataclasses import asdict, dataclass, field

from cryptography.fernet import InvalidToken

from tocsin.models.base import Json
from tocsin_runtime.http.problems import HttpProblemError
from tocsin_runtime.security.encryption import Vault


@dataclass
class Draft:
    base: Json
    """The definition that the changes apply to."""
    document: Json
    etag: str | None = None
    """The ETag of `base`, or None if no definition is stored."""
    version: int | None = None
    tab: dict[str, str] = field(default_factory=dict)
    conflict: Json | None = None
    """Describes the change by another user that the last save found."""

    def encrypt(self, vault: Vault, scope: str) -> str:
        """Encrypt the draft, since it can contain a secret that the user has entered."""
        return vault.encrypt(zlib.compress(json.dumps([scope, asdict(self)]).encode())).decode()

    @classmethod
    def decrypt(cls, vault: Vault, scope: str, ciphertext: str) -> Draft:
        """Raise a 400 error unless `ciphertext` is a draft that was encrypted with `scope`."""
        try:
            draft_scope, fields = json.loads(zlib.decompress(vault.decrypt(ciphertext.encode())))
        except InvalidToken, zlib.error:
            draft_scope = None
        if draft_scope != scope:
            raise HttpProblemError(400, "this form belongs to another page or tenant; reload the page")
        return cls(**fields)
