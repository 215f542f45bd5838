"""Template filters."""

import json
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from tocsin.models.base import Json
from tocsin.models.channels import CHANNEL_SPECS
from tocsin.utils.labels import format_label

Counts = Mapping[str, int]

# A tone is the CSS class that sets the color of a status. Other statuses are "neutral".
_STATUSES_BY_TONE = {
    "success": {"sent", "delivered", "accepted", "send", "healthy", "dispatched"},
    "error": {"failed", "bounced", "rejected", "failing"},
    "pending": {"held", "queued", "retrying", "retry", "unknown", "hold", "digest", "paused", "scheduled"},
    "info": {"running", "depends"},
}


def _format_channel(name: str) -> str:
    return CHANNEL_SPECS[name].label if name in CHANNEL_SPECS else format_label(name)


def _format_local_time(timestamp: str, zone: str, pattern: str) -> str:
    local_time = datetime.fromisoformat(timestamp).astimezone(ZoneInfo(zone))
    return local_time.strftime(pattern.replace("%e", str(local_time.day)))


def _format_compact_number(count: int) -> str:
    return f"{count / 1e6:g}M" if count >= 1e6 else f"{count / 1e3:g}k" if count >= 1e3 else str(count)


def _build_options(values: Iterable[str], label_filter: str = "") -> list[tuple[str, str]]:
    """Return (value, label) pairs for a select element, labelled by the filter `label_filter`."""
    return [(value, FILTERS.get(label_filter, str)(value)) for value in values]


def _get_tone(status: str) -> str:
    return next((tone for tone, statuses in _STATUSES_BY_TONE.items() if status in statuses), "neutral")


def sum_by_tone(counts: Counts) -> list[tuple[str, int]]:
    """Sum `counts`, which are keyed by status, for each tone that a chart shows."""
    tones = ("success", "pending", "neutral", "error")
    return [
        (tone, sum(count for status, count in counts.items() if _get_tone(status) == tone)) for tone in tones
    ]


def _sort_by_total(groups: Mapping[str, Counts]) -> list[tuple[str, int]]:
    return sorted(((name, sum(counts.values())) for name, counts in groups.items()), key=lambda row: -row[1])


def _group_by_reason(stats: Json, statuses: Iterable[str]) -> list[tuple[int, str, str]]:
    """Return (count, status, reason) rows, largest first. Messages without a reason get an empty reason."""
    rows = []
    for status in statuses:
        reasons = stats["reasons"].get(status, {})
        count_without_reason = stats["counts"].get(status, 0) - sum(reasons.values())
        rows += [
            (count, status, reason)
            for reason, count in [*reasons.items(), ("", count_without_reason)]
            if count
        ]
    return sorted(rows, reverse=True)


FILTERS: dict[str, Callable[..., Any]] = {
    "label": format_label,
    "channel": _format_channel,
    "reason": lambda text: text if " " in text else format_label(text),
    "shorten": lambda text, max_length: text if len(text) <= max_length else text[: max_length - 1] + "…",
    "local_time": _format_local_time,
    "number": lambda count: f"{count:,}",
    "quantity": lambda count, noun: f"{count:,} {noun}{'' if count == 1 else 's'}",
    "compact": _format_compact_number,
    "pretty_json": lambda value: json.dumps(value, indent=2, ensure_ascii=False),
    "inline_json": lambda value: json.dumps(value, ensure_ascii=False),
    "options": _build_options,
    "tone": _get_tone,
    "total": lambda counts: sum(counts.values()),
    "sum_by_tone": sum_by_tone,
    "count_tone": lambda counts, tone: dict(sum_by_tone(counts))[tone],
    "group_by_reason": _group_by_reason,
    "sort_by_total": _sort_by_total,
}
