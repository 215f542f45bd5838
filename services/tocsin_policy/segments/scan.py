"""Evaluating filters over a tenant's profiles in id order, for a limited time."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from tocsin_events import ids
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.definitions.expressions import ExpressionError, evaluate_condition_for_each
from tocsin_runtime.flow.batching import iterate_cooperatively

ROWS_PER_QUERY = 500
MAX_ID_CHARACTERS = 100_000
"""The limit on the total length of a result's ids, so that they fit in one event."""

_SELECT_PROFILES = """
SELECT recipient, profile, created_id < $4 FROM recipients WHERE tenant = $1 AND recipient > $2
ORDER BY recipient LIMIT $3
"""


def build_filter_context(now: datetime) -> dict[str, str]:
    """Return the variables of a filter, other than `recipient`."""
    return {"now": now.isoformat(timespec="seconds").replace("+00:00", "Z")}


@dataclass
class ScanResult:
    last_scanned: str
    recipients: list[str] = field(default_factory=list)
    is_last: bool = False
    error_count: int = 0
    error: str | None = None


@dataclass(frozen=True)
class SegmentScan:
    """Selects the recipients who match any of `expressions`. A recipient does not match one that fails."""

    tenant: str
    expressions: Sequence[str]
    now: datetime
    created_before: int
    """A timestamp in microseconds. Recipients created later do not match."""

    async def read_page(self, db: Queries, after: str, seconds: float) -> ScanResult:
        """Scan the recipients whose id is greater than `after` for about `seconds`, and at least one."""
        result, deadline, character_count = ScanResult(after), time.monotonic() + seconds, 0
        context = build_filter_context(self.now)
        max_id = ids.build_min_id(self.created_before)
        while not result.is_last:
            rows = await db.fetch(_SELECT_PROFILES, self.tenant, result.last_scanned, ROWS_PER_QUERY, max_id)
            profiles = [profile | {"id": id} for id, profile, _ in rows]
            evaluations = [
                evaluate_condition_for_each(expression, "recipient", profiles, context)
                for expression in self.expressions
            ]
            async for (id, _, is_eligible), *values in iterate_cooperatively(
                zip(rows, *evaluations, strict=True)
            ):
                result.last_scanned = id
                if is_eligible and True in values:
                    result.recipients.append(id)
                    character_count += len(id)
                elif is_eligible and any(values):
                    error = next(value for value in values if isinstance(value, ExpressionError))
                    result.error_count += 1
                    result.error = result.error or f"recipient {id!r}: {error}"
                if character_count >= MAX_ID_CHARACTERS or time.monotonic() >= deadline:
                    return result
            result.is_last = len(rows) < ROWS_PER_QUERY
        return result
