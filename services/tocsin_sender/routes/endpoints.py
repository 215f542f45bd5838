"""Routes that read and rotate the secret that signs a recipient's webhooks."""

from tocsin.models.base import Id
from tocsin.models.providers import EndpointSecret, Rotation
from tocsin_events import ids
from tocsin_runtime.audit.recording import record_change
from tocsin_runtime.http.auth import ManageCaller
from tocsin_runtime.http.routing import create_service_router
from tocsin_runtime.security.webhook_signing import rotate_stored_secret
from tocsin_sender.accounts.webhook_secrets import load_signing_secrets, lock_signing_secrets

router = create_service_router("sender", "Webhook endpoints")


@router.get("/endpoints/{recipient}")
async def get_endpoint_secret(caller: ManageCaller, recipient: Id) -> EndpointSecret:
    """Return the secret that signs this recipient's webhooks."""
    key = caller.tenant, recipient
    async with caller.runtime.transaction() as tx:
        secrets = await load_signing_secrets(tx, {key: ids.generate_id()})
        return secrets[key].to_response(tx.runtime.vault, tx.now)


@router.post("/endpoints/{recipient}/rotate")
async def rotate_endpoint_secret(
    caller: ManageCaller, recipient: Id, body: Rotation | None = None
) -> EndpointSecret:
    """Create a new secret. Webhooks are also signed with the previous secrets until `overlap` ends."""
    key = caller.tenant, recipient
    async with caller.runtime.transaction() as tx:
        secrets = await lock_signing_secrets(tx, {key: ids.generate_id()})
        primary_key = {"tenant": caller.tenant, "recipient": recipient}
        record_change(tx, caller, f"endpoints/{recipient}", action="rotate")
        return await rotate_stored_secret(tx, "endpoints", primary_key, secrets[key], body)
