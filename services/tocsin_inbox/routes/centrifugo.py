"""Routes for a tenant's Centrifugo settings."""

from cryptography.fernet import InvalidToken
from pydantic import SecretStr
from sqlmodel import select

from tocsin.models.base import Json
from tocsin.models.inbox import Centrifugo, SavedCentrifugo
from tocsin_inbox.tables import MirrorRow
from tocsin_runtime.audit.recording import record_change
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.http.auth import Caller, ManageCaller, ReadCaller
from tocsin_runtime.http.preconditions import Etag, Preconditions
from tocsin_runtime.http.problems import HttpProblemError, build_field_error
from tocsin_runtime.http.routing import create_service_router
from tocsin_runtime.outbound import RequestBlockedError, parse_url

router = create_service_router("inbox", "Inbox")


def _build_not_configured_error() -> HttpProblemError:
    return HttpProblemError(404, "Centrifugo is not configured; configure it with PUT /v1/centrifugo")


async def _find_row(db: Queries, tenant: str) -> MirrorRow | None:
    return await db.fetch_first(select(MirrorRow).where(MirrorRow.tenant == tenant))


def _dump_state(caller: Caller, row: MirrorRow | None) -> Json | None:
    if not row:
        return None
    try:
        api_key = caller.runtime.vault.decrypt(row.api_key).decode()
    except InvalidToken:  # A damaged row must remain replaceable.
        api_key = ""
    return {"url": row.url, "channel": row.channel, "api_key": SecretStr(api_key)}


@router.put("/centrifugo")
async def put_centrifugo(
    caller: ManageCaller, body: Centrifugo, preconditions: Preconditions
) -> SavedCentrifugo:
    """Configure a Centrifugo server, to which every new inbox item is then also published."""
    try:
        url = parse_url(body.url)
    except RequestBlockedError as error:
        raise build_field_error("url", str(error)) from None
    if url.username or url.password or url.query_string or url.fragment:
        raise build_field_error(
            "url", "must have no credentials, query or fragment, such as https://live.example.com"
        )
    encrypted_key = caller.runtime.vault.encrypt(body.api_key.encode())
    row = MirrorRow(
        tenant=caller.tenant, url=body.url, channel=body.channel, api_key=encrypted_key, error=None
    )
    async with caller.runtime.transaction() as tx:
        await tx.acquire_locks(f"centrifugo/{caller.tenant}")
        before, after = _dump_state(caller, await _find_row(tx, caller.tenant)), _dump_state(caller, row)
        preconditions.check(before, after)
        await tx.upsert(row)
        record_change(tx, caller, "centrifugo", before, after)
    return SavedCentrifugo(url=body.url, channel=body.channel)


@router.get("/centrifugo")
async def get_centrifugo(caller: ReadCaller, etag: Etag) -> SavedCentrifugo:
    if not (row := await _find_row(caller.runtime.db, caller.tenant)):
        raise _build_not_configured_error()
    etag.set(_dump_state(caller, row))
    return SavedCentrifugo(url=row.url, channel=row.channel, error=row.error)


@router.delete("/centrifugo", status_code=204)
async def delete_centrifugo(caller: ManageCaller, preconditions: Preconditions) -> None:
    async with caller.runtime.transaction() as tx:
        await tx.acquire_locks(f"centrifugo/{caller.tenant}")
        if not (before := _dump_state(caller, await _find_row(tx, caller.tenant))):
            raise _build_not_configured_error()
        preconditions.check(before, None)
        await tx.execute("DELETE FROM mirrors WHERE tenant = $1", caller.tenant)
        await tx.execute("DELETE FROM publications WHERE tenant = $1", caller.tenant)
        record_change(tx, caller, "centrifugo", before, None)
