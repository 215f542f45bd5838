"""The tenant's recipients, workspaces and restrictions. Each is fetched once, and both scenarios read it."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import batched
from typing import NamedTuple

from cachetools import FIFOCache

from tocsin import Client
from tocsin.errors import NotFound
from tocsin.models.base import Json
from tocsin.models.simulation import MAX_POLICY_DATA_KEYS
from tocsin_cli.simulation.storage import DiskMap
from tocsin_policy.evaluation.context import ActivePause
from tocsin_policy.evaluation.loader import RecipientData
from tocsin_policy.restrictions.suppression_matches import SuppressionEntry

ALL_RECIPIENTS = "*"
"""The key of the audience of all recipients. A real audience's key cannot contain this character."""
_MEMORY_ENTRIES = 4 * MAX_POLICY_DATA_KEYS


class CapUsage(NamedTuple):
    message_id: str
    channel: str
    approved_at: datetime
    is_certain: bool = True


class StoredRecipient(NamedTuple):
    data: RecipientData = RecipientData()
    mutes: Sequence[tuple[str, str | None]] = ()
    cap_usage: Sequence[tuple[str, CapUsage]] = ()
    """The category and the usage of each message that counts towards a cap."""


class StoredWorkspace(NamedTuple):
    body: Json
    preferences: Json | None


class BatchLoader[K: tuple[str, ...], V]:
    """A read-through cache on disk, with the most recently loaded entries also in memory."""

    def __init__(self, database: sqlite3.Connection, fetch: Callable[[Sequence[K]], dict[K, V]]) -> None:
        self._fetch = fetch
        self._disk: DiskMap[K, V] = DiskMap(database)
        self._memory: FIFOCache[K, V] = FIFOCache(_MEMORY_ENTRIES)

    def prefetch(self, keys: Iterable[K]) -> None:
        missing = (key for key in dict.fromkeys(keys) if not self._load_from_disk(key))
        for page in batched(missing, MAX_POLICY_DATA_KEYS, strict=False):
            for key, value in self._fetch(page).items():
                self._disk[key] = self._memory[key] = value

    def _load_from_disk(self, key: K) -> bool:
        if key not in self._memory and (value := self._disk.get(key)) is not None:
            self._memory[key] = value
        return key in self._memory

    def get(self, key: K) -> V:
        if key not in self._memory:
            self.prefetch([key])
        return self._memory[key]


class ServerData:
    def __init__(self, client: Client, database: sqlite3.Connection) -> None:
        self._client = client
        self.url = client.credentials.url
        self.tenant = client.simulation.get_policy_data({})
        self.pauses = [
            ActivePause(pause.key, pause.model_dump(exclude={"key", "created_at"}, exclude_none=True), None)
            for pause in client.pauses.list()
        ]
        self.recipients = BatchLoader(database, self._fetch_recipients)
        self.workspaces = BatchLoader(database, self._fetch_workspaces)
        self.suppressions = BatchLoader(database, self._fetch_suppressions)
        """The entries by channel and address."""
        self._members: DiskMap[tuple[str, str], None] = DiskMap(database)
        self._fetched_audiences: DiskMap[tuple[str], None] = DiskMap(database)

    def _fetch_recipients(self, keys: Sequence[tuple[str]]) -> dict[tuple[str], StoredRecipient]:
        response = self._client.simulation.get_policy_data({"recipients": [id for (id,) in keys]})
        return {
            (item.id,): StoredRecipient(
                RecipientData(
                    item.profile,
                    item.preferences,
                    [[device.channel, device.address, device.provider or ""] for device in item.devices],
                ),
                [(mute.subject, mute.workspace) for mute in item.mutes],
                [
                    (message.category, CapUsage(message.id, message.channel, message.approved_at))
                    for message in item.capped_messages
                ],
            )
            for item in response.recipients
        }

    def _fetch_workspaces(self, keys: Sequence[tuple[str]]) -> dict[tuple[str], StoredWorkspace]:
        response = self._client.simulation.get_policy_data({"workspaces": [id for (id,) in keys]})
        return {
            (item.id,): StoredWorkspace(item.definition, item.preferences) for item in response.workspaces
        }

    def _fetch_suppressions(
        self, keys: Sequence[tuple[str, str]]
    ) -> dict[tuple[str, str], list[SuppressionEntry]]:
        entries: dict[tuple[str, str], list[SuppressionEntry]] = {key: [] for key in keys}
        addresses = [{"channel": channel, "address": address} for channel, address in keys]
        for item in self._client.simulation.get_policy_data({"addresses": addresses}).suppressions:
            entries[item.channel, item.address].append(
                SuppressionEntry(item.reason, item.sender or "", item.workspace or "", item.expires_at)
            )
        return entries

    def iter_members(self, audience: str) -> Iterator[str]:
        """Yield the ids of the members in sorted order. An unknown audience is empty."""
        if (audience,) not in self._fetched_audiences:
            client = self._client
            with suppress(NotFound):
                members = (
                    client.recipients.list()
                    if audience == ALL_RECIPIENTS
                    else client.audiences.members(audience)
                )
                for member in members:
                    self._members[audience, member.id] = None
            self._fetched_audiences[audience,] = None
        return (id for (_, id), _ in self._members.iter_items(audience))
