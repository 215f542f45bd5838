"""The server-sent event stream of an inbox.

A stream stores only its position, and reads later items from the database when it is notified. It can
therefore resume on any replica, and nothing is buffered for a slow client.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from sse_starlette import ServerSentEvent

from tocsin_inbox.items.queries import InboxKey, InboxQuery, to_inbox_item
from tocsin_runtime.background.task import BackgroundTask
from tocsin_runtime.database.queries import transpose_rows
from tocsin_runtime.errors import get_log_fields, is_transient_error
from tocsin_runtime.runtime import Runtime
from tocsin_runtime.security.link_redaction import redact_link_tokens
from tocsin_runtime.security.tokens import Credential

_POLL_SECONDS = 0.5
_BATCH_SIZE = 100
_SELECT_POSITIONS = """
SELECT *, (SELECT position FROM inboxes WHERE (tenant, recipient) = (inbox_keys.tenant, inbox_keys.recipient))
FROM unnest($1::text[], $2::text[]) AS inbox_keys (tenant, recipient)
"""


@dataclass(eq=False, slots=True)
class StreamListener:
    credential: Credential
    position: int = 0
    notified: asyncio.Event = field(default_factory=asyncio.Event)
    is_closed: bool = False


class StreamNotifier(BackgroundTask):
    """Notifies this replica's streams when their inbox changes.

    A commit on this replica notifies them immediately, and commits on other replicas are found by polling.
    PostgreSQL's NOTIFY would have lower latency, but it serializes all commits that use it.
    """

    min_interval = _POLL_SECONDS

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._listeners: defaultdict[InboxKey, set[StreamListener]] = defaultdict(set)

    async def start(self) -> None:
        # The HTTP server waits for open responses before background tasks stop, so streams must end earlier.
        self._shutdown_task = asyncio.create_task(self._notify_on_shutdown())

    async def _notify_on_shutdown(self) -> None:
        await self.runtime.stopping.wait()
        self.notify_listeners(list(self._listeners))

    @contextmanager
    def listen(self, inbox_key: InboxKey, credential: Credential) -> Iterator[StreamListener]:
        listener = StreamListener(credential)
        self._listeners[inbox_key].add(listener)
        self.wake()
        try:
            yield listener
        finally:
            self._listeners[inbox_key].remove(listener)
            if not self._listeners[inbox_key]:
                del self._listeners[inbox_key]

    def notify_listeners(self, inbox_keys: Iterable[InboxKey]) -> None:
        for inbox_key in inbox_keys:
            for listener in self._listeners.get(inbox_key, ()):
                listener.notified.set()

    async def run_once(self) -> float:
        if not self._listeners:
            return 60
        runtime = self.runtime
        listeners = [
            (inbox_key, listener) for inbox_key, group in self._listeners.items() for listener in group
        ]
        rows = await runtime.db.fetch(_SELECT_POSITIONS, *transpose_rows(list(self._listeners)))
        positions = {(tenant, recipient): position or 0 for tenant, recipient, position in rows}
        for inbox_key, listener in listeners:
            expires_at = listener.credential.expires_at
            is_expired = expires_at is not None and expires_at < time.time()
            listener.is_closed = is_expired or await self._is_revoked(listener.credential)
            if listener.is_closed or positions[inbox_key] != listener.position:
                listener.notified.set()
        return _POLL_SECONDS

    async def _is_revoked(self, credential: Credential) -> bool:
        """Return whether `credential` is revoked. Return True if the lookup fails with a permanent error."""
        try:
            return await self.runtime.definitions.is_revoked(self.runtime.db, credential)
        except Exception as error:
            if is_transient_error(error):
                raise
            self.runtime.log.error("stream.check_failed", tenant=credential.tenant, **get_log_fields(error))
            return True


async def stream_events(
    runtime: Runtime, credential: Credential, inbox: InboxQuery, after: int
) -> AsyncIterator[ServerSentEvent]:
    """Yield each item after the position `after`, and the counts initially and after every change."""
    last_counts = None
    with runtime.get_component(StreamNotifier).listen(inbox.key, credential) as listener:
        try:
            while not (listener.is_closed or runtime.stopping.is_set()):
                listener.notified.clear()
                listener.position, item_count, counts = await inbox.fetch_state(runtime.db)
                rows = await inbox.list_items(
                    runtime.db, _BATCH_SIZE, after=after, max_position=listener.position, order="ASC"
                )
                for row in rows:
                    after = row["position"]
                    item = redact_link_tokens(credential, to_inbox_item(row))
                    yield ServerSentEvent(item.model_dump_json(), event="item", id=str(after))
                if len(rows) == _BATCH_SIZE:
                    continue
                after = listener.position
                # Deleting a read item changes only item_count.
                if rows or (item_count, counts) != last_counts:
                    last_counts = item_count, counts
                    yield ServerSentEvent(counts.model_dump_json(), event="counts", id=str(after))
                await listener.notified.wait()
        except Exception as error:
            # After a transient error the stream ends, and the client reconnects.
            if not is_transient_error(error):
                raise
