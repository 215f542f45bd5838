"""Routes that save, list, delete and test providers."""

import asyncio
import time
from functools import partial
from typing import Annotated

from pydantic import BeforeValidator
from pydantic_core import to_json
from sqlmodel import select
from sqlmodel.sql.expression import SelectOfScalar

from tocsin.models.base import Key, Page
from tocsin.models.channels import CHANNEL_SPECS
from tocsin.models.content import Content
from tocsin.models.providers import Provider as ProviderDefinition
from tocsin.models.providers import SavedProvider, Trial, TrialResult
from tocsin.models.versions import Diff
from tocsin_events import ids
from tocsin_events.envelope import BUILT_IN_VERSION, Envelope
from tocsin_events.messages import Delivery
from tocsin_runtime.audit.recording import record_change
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.definitions.read_only import ignore_read_only_fields
from tocsin_runtime.http.auth import Caller, ManageCaller, ReadCaller
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.preconditions import Etag, Preconditions, WriteConditions
from tocsin_runtime.http.problems import build_field_error, build_not_found_error
from tocsin_runtime.http.routing import create_service_router
from tocsin_runtime.validation.allowlist import NOT_ALLOWLISTED, get_allowlist
from tocsin_sender.accounts.cache import ProviderCache, UnusableProvider, read_definition
from tocsin_sender.accounts.changes import (
    ProviderState,
    keep_listed_secrets,
    list_provider_changes,
    resolve_provider,
)
from tocsin_sender.accounts.plugin_guard import GuardedProvider
from tocsin_sender.accounts.webhook_secrets import attach_webhook_secrets
from tocsin_sender.deliveries.models import INITIAL_RETRY_STATE, ClaimedAttempt, QueuedDelivery
from tocsin_sender.deliveries.rerouting import request_reroute
from tocsin_sender.deliveries.transitions import get_attempt_outcome
from tocsin_sender.providers import Accepted, Skipped
from tocsin_sender.tables import ProviderRow, ProviderVersionRow

_TEST_TIMEOUT_SECONDS = 25
_TEST_TEXT = "This is a test of your provider in Tocsin."

router = create_service_router("sender", "Providers")

# Pydantic runs the last of these validators first.
ProviderBody = Annotated[
    ProviderDefinition,
    ignore_read_only_fields(ProviderDefinition, SavedProvider),
    BeforeValidator(keep_listed_secrets),
]


def _serialize_provider(caller: Caller, row: ProviderRow) -> SavedProvider:
    provider_cache = caller.runtime.get_component(ProviderCache)
    provider = provider_cache.build_provider(row)
    attributes = GuardedProvider(provider).attributes
    try:
        secret_names = sorted(provider_cache.decrypt_secrets(row))
    except Exception:  # The response's `error` field reports the failure.
        secret_names = []
    return SavedProvider.from_stored(
        {
            **read_definition(row).model_dump(mode="json"),
            "key": row.key,
            "secrets": secret_names,
            "callback_url": provider_cache.get_callback_url(row) if attributes.supports_callbacks else None,
            "public_key": attributes.public_key,
            "error": provider.error if isinstance(provider, UnusableProvider) else None,
        }
    )


def _select_provider(caller: Caller, key: str) -> SelectOfScalar[ProviderRow]:
    return select(ProviderRow).where(ProviderRow.tenant == caller.tenant, ProviderRow.key == key)


async def _load_provider(
    db: Queries, caller: Caller, key: str
) -> tuple[ProviderRow, ProviderState] | tuple[None, None]:
    row = await db.fetch_first(_select_provider(caller, key))
    return (
        (row, ProviderState.from_row(caller.runtime.get_component(ProviderCache), row))
        if row
        else (None, None)
    )


async def _lock_provider(tx: Transaction, caller: Caller, key: str) -> None:
    await tx.acquire_locks(f"provider/{caller.tenant}/{key}")  # A new provider has no row to lock.
    await tx.fetch_first(_select_provider(caller, key).with_for_update())  # Senders update `next_call_at`.


def _check_and_record(
    tx: Transaction, caller: Caller, key: str, conditions: WriteConditions, *states: ProviderState | None
) -> None:
    before, after = (state.dump_with_secrets() if state else None for state in states)
    conditions.check(before, after)
    record_change(tx, caller, f"providers/{key}", before, after)


def _get_scope(definition: ProviderDefinition) -> tuple[str, str | None, set[str]]:
    return definition.channel, definition.workspace, set(definition.categories)


async def _update_provider_version(tx: Transaction, tenant: str) -> None:
    await tx.upsert(ProviderVersionRow(tenant=tenant, version=ids.generate_id()))
    tx.after_commit(partial(tx.runtime.get_component(ProviderCache).invalidate, tenant))


@router.put("/providers/{key}")
async def save_provider(
    caller: ManageCaller, key: Key, body: ProviderBody, preconditions: Preconditions
) -> SavedProvider:
    """Create or replace a provider. A secret setting is removed unless it has a value or is `${KEEP}`."""
    async with caller.runtime.transaction() as tx:
        await _lock_provider(tx, caller, key)
        previous_row, previous = await _load_provider(tx, caller, key)
        state = resolve_provider(caller, previous, body)
        _check_and_record(tx, caller, key, preconditions, previous, state)
        row = ProviderRow(
            tenant=caller.tenant,
            key=key,
            version=ids.generate_id(),
            definition=state.definition.model_dump(mode="json", exclude_none=True),
            secrets=caller.runtime.vault.encrypt(to_json(state.secrets)),
            next_call_at=0,
        )
        if previous_row and read_definition(previous_row).rate_limit == body.rate_limit:
            row.next_call_at = previous_row.next_call_at
        if not previous or _get_scope(previous.definition) != _get_scope(body):
            await request_reroute(tx, caller.tenant)
        await tx.upsert(row)
        await _update_provider_version(tx, caller.tenant)
    return _serialize_provider(caller, row)


@router.post("/providers/{key}/diff")
async def diff_provider(caller: ReadCaller, key: Key, body: ProviderBody) -> Diff:
    """Validate a provider, and return what saving it would change. Nothing is saved.

    Comparing a value with a stored secret requires the scope `manage`.
    """
    _, stored = await _load_provider(caller.runtime.db, caller, key)
    return Diff(changes=list_provider_changes(stored, resolve_provider(caller, stored, body)))


@router.get("/providers")
async def list_providers(caller: ReadCaller, pagination: Pagination) -> Page[SavedProvider]:
    statement = select(ProviderRow).where(ProviderRow.tenant == caller.tenant)
    return await pagination.fetch_page(
        caller.runtime.db, statement, ProviderRow.key, partial(_serialize_provider, caller)
    )


@router.get("/providers/{key}")
async def get_provider(caller: ReadCaller, key: Key, etag: Etag) -> SavedProvider:
    row, state = await _load_provider(caller.runtime.db, caller, key)
    if not (row and state):
        raise build_not_found_error("provider", key)
    etag.set(state.dump_with_secrets())
    return _serialize_provider(caller, row)


@router.delete("/providers/{key}", status_code=204)
async def delete_provider(caller: ManageCaller, key: Key, preconditions: Preconditions) -> None:
    """Delete a provider. Its queued messages are rerouted to the provider that now matches them."""
    async with caller.runtime.transaction() as tx:
        await _lock_provider(tx, caller, key)
        _, state = await _load_provider(tx, caller, key)
        if not state:
            raise build_not_found_error("provider", key)
        _check_and_record(tx, caller, key, preconditions, state, None)
        await tx.execute("DELETE FROM providers WHERE tenant = $1 AND key = $2", caller.tenant, key)
        await _update_provider_version(tx, caller.tenant)


@router.post("/providers/{key}/test")
async def try_provider(caller: ManageCaller, key: Key, body: Trial) -> TrialResult:
    """Send a test message through this provider, without failover, and return the result."""
    runtime = caller.runtime
    account = await runtime.get_component(ProviderCache).load_account(runtime.db, caller.tenant, key)
    if account is None:
        raise build_not_found_error("provider", key)
    channel, recipient = account.definition.channel, body.recipient or "test"
    if not body.to and CHANNEL_SPECS[channel].needs_address:
        raise build_field_error("to", "specify the address to send the test message to")
    allowlist = get_allowlist(await runtime.definitions.get_settings(runtime.db, caller.tenant))
    if allowlist and not allowlist.allows_address(channel, body.to):
        return TrialResult(outcome="skipped", error=NOT_ALLOWLISTED)
    envelope = Envelope(
        id=ids.build_message_id(ids.build_run_id(ids.generate_id(), recipient), 0),
        tenant=caller.tenant,
        recipient=recipient,
        workflow="provider.test",
        version=BUILT_IN_VERSION,
        category="provider.test",
        step=channel,
        channel=channel,
        lane="urgent",
        accepted_at=runtime.clock.now(),
    )
    content = Content(
        subject="Tocsin test", title="Tocsin test", text=_TEST_TEXT, payload={"text": _TEST_TEXT}
    )
    delivery = Delivery(envelope=envelope, sequence=0, approved_at=time.time(), to=[body.to], content=content)
    attempt = ClaimedAttempt(QueuedDelivery(delivery, envelope, 0, INITIAL_RETRY_STATE), account)
    async with runtime.transaction() as tx:
        await attach_webhook_secrets(tx, [attempt])
    try:
        async with asyncio.timeout(_TEST_TIMEOUT_SECONDS):
            result = await account.guarded.send(delivery, body.to, attempt.secrets)
    except TimeoutError:
        return TrialResult(
            outcome="unknown", error=f"the provider did not respond within {_TEST_TIMEOUT_SECONDS} seconds"
        )
    if isinstance(result, Skipped):
        return TrialResult(outcome="skipped", error=result.reason)
    if isinstance(result, Accepted):
        return TrialResult(outcome="accepted", provider_message_id=result.provider_message_id)
    return TrialResult(outcome=get_attempt_outcome(result), error=result.error)
