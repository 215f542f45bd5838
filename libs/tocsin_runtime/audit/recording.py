"""Recording a change in the transaction that makes it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tocsin_events import ids
from tocsin_events.audit import ChangeRecorded
from tocsin_runtime.audit.changes import ResourceState, dump_state, list_changes
from tocsin_runtime.database.transaction import Transaction


class Author(Protocol):
    """A `Caller`, or an `ExplicitAuthor`."""

    @property
    def tenant(self) -> str: ...
    @property
    def actor(self) -> str: ...


class ExplicitAuthor(NamedTuple):
    """The author of a change that has no caller, or that the admin key makes in `tenant`.

    An empty `tenant` selects the deployment's own log, which outlasts a tenant's deletion.
    """

    tenant: str
    actor: str


def record_change(
    tx: Transaction,
    author: Author,
    resource: str,
    before: ResourceState = None,
    after: ResourceState = None,
    *,
    action: str | None = None,
    address_hash: bytes | None = None,
    recipients: Sequence[str] = (),
) -> None:
    """Add an entry to the audit log when `tx` commits, unless `before` equals `after`.

    Read `before` under the lock that serializes the resource's writes. `resource` is its path without `/v1/`.
    `action` defaults to create, update or delete. An `action` without states, such as a rotation, is always
    recorded. For `address_hash` and `recipients`, see `ChangeRecorded`.
    """
    before, after = dump_state(before), dump_state(after)
    changes, omitted_count = list_changes(before, after)
    if before is None and after is None:
        if action is None:
            return
    elif before is not None and after is not None and not changes:
        return
    tx.emit(
        ChangeRecorded(
            tenant=author.tenant,
            id=ids.generate_id(),
            actor=author.actor,
            action=action or ("create" if before is None else "delete" if after is None else "update"),
            resource=resource,
            changes=changes,
            omitted_count=omitted_count,
            address_hash=address_hash,
            recipients=[*recipients],
        )
    )
