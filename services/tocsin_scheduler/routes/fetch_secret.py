"""Routes for the secret that signs a tenant's fetch requests."""

from tocsin.models.providers import EndpointSecret, Rotation
from tocsin_runtime.audit.recording import record_change
from tocsin_runtime.http.auth import ManageCaller
from tocsin_runtime.http.routing import create_service_router
from tocsin_scheduler.steps.fetch_secret import load_secrets, rotate_secret

router = create_service_router("scheduler", "Fetch secret")


@router.get("/fetch-secret")
async def get_fetch_secret(caller: ManageCaller) -> EndpointSecret:
    """Return the secret that signs the requests of `fetch` steps."""
    async with caller.runtime.transaction() as tx:
        return (await load_secrets(tx, caller.tenant)).to_response(tx.runtime.vault, tx.now)


@router.post("/fetch-secret/rotate")
async def rotate_fetch_secret(caller: ManageCaller, body: Rotation | None = None) -> EndpointSecret:
    """Create a new secret. Previous secrets also sign requests until the overlap ends."""
    async with caller.runtime.transaction() as tx:
        record_change(tx, caller, "fetch-secret", action="rotate")
        return await rotate_secret(tx, caller.tenant, body)
