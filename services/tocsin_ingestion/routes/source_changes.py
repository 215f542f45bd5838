"""The audit entry and the ETag of a source."""

from pydantic import SecretStr

from tocsin.models.base import Json
from tocsin.models.sources import SECRET_FIELDS
from tocsin_ingestion.sources.definition import decrypt_secrets
from tocsin_ingestion.tables import SourceRow
from tocsin_runtime.audit.recording import ExplicitAuthor, record_change
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.http.auth import Caller
from tocsin_runtime.http.preconditions import WriteConditions


def dump_state(caller: Caller, row: SourceRow | None) -> Json | None:
    """Return the definition in `row`, with its connections marked as secret.

    The tenant can read its audit log, but only the admin key may read a source's brokers and logins.
    """
    if not row:
        return None
    state = dict(row.body) if isinstance(row.body, dict) else {}
    for section in SECRET_FIELDS:
        if isinstance(fields := state.get(section), dict):
            state[section] = {name: SecretStr(str(value)) for name, value in fields.items()}
    for path, secret in decrypt_secrets(caller.runtime.vault, row).items():
        state[path] = SecretStr(secret)
    return state


def check_and_record_change(
    caller: Caller,
    preconditions: WriteConditions,
    tx: Transaction,
    stored: SourceRow | None,
    replacement: SourceRow | None,
) -> None:
    """A source that moves to another tenant is deleted in one audit log and created in the other."""
    before, after = dump_state(caller, stored), dump_state(caller, replacement)
    preconditions.check(before, after)
    for tenant, key in {(row.tenant, row.name) for row in (stored, replacement) if row}:
        record_change(
            tx,
            ExplicitAuthor(tenant, caller.actor),
            f"sources/{key}",
            before if stored and stored.tenant == tenant else None,
            after if replacement and replacement.tenant == tenant else None,
        )
