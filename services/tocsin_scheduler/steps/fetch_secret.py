"""Storage of the secret that signs a tenant's fetch requests."""

from tocsin.models.providers import EndpointSecret, Rotation
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.security.webhook_signing import SigningSecrets, generate_salt, rotate_stored_secret

_SELECT = "SELECT salt, previous FROM fetch_secrets WHERE tenant = $1"
# The no-op update locks an existing row, and makes a concurrent insert return the other transaction's salt.
_LOCK = """
INSERT INTO fetch_secrets (tenant, salt) VALUES ($1, $2)
ON CONFLICT (tenant) DO UPDATE SET salt = fetch_secrets.salt RETURNING salt, previous
"""


async def load_secrets(tx: Transaction, tenant: str) -> SigningSecrets:
    """Return the signing secrets of `tenant`, creating the first one if there is none."""
    [row] = await tx.fetch(_SELECT, tenant) or await tx.fetch(_LOCK, tenant, generate_salt())
    return SigningSecrets(*row)


async def rotate_secret(tx: Transaction, tenant: str, rotation: Rotation | None) -> EndpointSecret:
    [row] = await tx.fetch(_LOCK, tenant, generate_salt())
    return await rotate_stored_secret(tx, "fetch_secrets", {"tenant": tenant}, SigningSecrets(*row), rotation)
