"""The server URL and keys, and where they are read from."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from tocsin.errors import NotConfigured

CREDENTIALS_FILE = Path(".tocsin/credentials.json")


@dataclass(frozen=True)
class Credentials:
    url: str
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", self.url):
            raise NotConfigured("the URL needs a scheme and no credentials, e.g. http://127.0.0.1:8700")
        if not (self.api_key or self.admin_key):
            raise NotConfigured(f"no API key is configured for {self.url}; set TOCSIN_API_KEY")
        if not all(re.fullmatch(r"[!-~]+", key) for key in (self.api_key, self.admin_key) if key):
            raise NotConfigured("a key must not contain whitespace or non-ASCII characters")

    def get_key(self, admin: bool) -> str:
        """Return the admin key if `admin` is true, otherwise the API key.

        If only one of the two keys is set, return that key. The server checks whether it permits the request.
        """
        return (admin and self.admin_key) or self.api_key or self.admin_key or ""


def find_credentials(
    url: str | None = None, api_key: str | None = None, admin_key: str | None = None
) -> Credentials:
    """Return the server URL and the keys.

    Each is read from its argument, or else from its environment variable, or else from CREDENTIALS_FILE,
    which `tocsin up` writes.
    """
    url, api_key, admin_key = (
        (argument or os.environ.get(variable, "")).strip()
        for argument, variable in (
            (url, "TOCSIN_URL"),
            (api_key, "TOCSIN_API_KEY"),
            (admin_key, "TOCSIN_ADMIN_KEY"),
        )
    )
    url = url.rstrip("/")
    try:
        stored = read_credentials(CREDENTIALS_FILE)
    except NotConfigured:
        if not url:
            raise
        return Credentials(url, api_key, admin_key)
    if url not in ("", stored.url):  # Send the stored keys only to the stored URL.
        return Credentials(url, api_key, admin_key)
    return Credentials(stored.url, api_key or stored.api_key, admin_key or stored.admin_key)


def read_credentials(path: Path) -> Credentials:
    try:
        fields = json.loads(path.read_bytes())
        return Credentials(fields["url"], fields.get("api_key"), fields.get("admin_key"))
    except FileNotFoundError:
        raise NotConfigured(
            f"set TOCSIN_URL and TOCSIN_API_KEY, or run `tocsin up` in this directory to create {path}"
        ) from None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise NotConfigured(f"cannot read the URL and keys from {path}: {error}") from None
