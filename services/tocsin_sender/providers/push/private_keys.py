"""Parsing of the private keys in provider settings."""

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import load_pem_private_key


def parse_private_key(pem: str) -> PrivateKeyTypes | None:
    """Return the key in `pem`, or None if it is invalid.

    Escaped newlines are accepted, because users copy the value from a JSON key file.
    """
    try:
        return load_pem_private_key(pem.replace("\\n", "\n").encode(), password=None)
    except ValueError, TypeError, UnsupportedAlgorithm:
        return None
