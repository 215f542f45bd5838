"""Computes the data for the overview's bar chart."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from tocsin.models.base import Json
from tocsin_admin.web.filters import sum_by_tone


class ChartRange(NamedTuple):
    label: str
    bar_count: int
    unit: str
    """The duration of one bar: "minute", "hour" or "day"."""
    label_interval: int

    @property
    def bucket(self) -> str:
        """The `bucket` parameter for /v1/stats.

        Daily bars are summed from hourly buckets, because the ledger's daily buckets are in UTC and not in
        the tenant's time zone.
        """
        return "minute" if self.unit == "minute" else "hour"

    def compute_bar_starts(self, now: datetime, zone: str) -> list[datetime]:
        """Return the start time of each bar. The last bar contains `now`."""
        last = now.astimezone(UTC).replace(second=0, microsecond=0)
        if self.unit == "hour":
            last = last.replace(minute=0)
        elif self.unit == "day":
            last = last.astimezone(ZoneInfo(zone)).replace(hour=0, minute=0)
        return [last - timedelta(**{f"{self.unit}s": offset}) for offset in reversed(range(self.bar_count))]


CHART_RANGES = {
    "1h": ChartRange("Hour", 60, "minute", 10),
    "24h": ChartRange("Day", 24, "hour", 4),
    "7d": ChartRange("Week", 7, "day", 1),
    "30d": ChartRange("Month", 30, "day", 5),
}


def _round_axis_maximum(max_count: int) -> int:
    """Return a round number that is at least `max_count` and is divisible by 4."""
    return next(
        (candidate for candidate in (4, 8, 12, 16, 20, 32) if candidate >= max_count), 0
    ) or 10 * _round_axis_maximum(-(-max_count // 10))


def build_chart(chart_range: ChartRange, bar_starts: Sequence[datetime], buckets: Sequence[Json]) -> Json:
    counts: list[Counter[str]] = [Counter() for _ in bar_starts]
    for bucket in buckets:
        bar = bisect_right(bar_starts, datetime.fromisoformat(bucket["start"])) - 1
        counts[max(bar, 0)].update(bucket["counts"])
    return {
        "axis_maximum": _round_axis_maximum(max(bar.total() for bar in counts)),
        "time_format": "%e %b" if chart_range.unit == "day" else "%H:%M",
        "label_interval": chart_range.label_interval,
        "bars": [
            {"start": start.isoformat(), "counts": dict(bar), "segments": sum_by_tone(bar)}
            for start, bar in zip(bar_starts, counts, strict=True)
        ],
    }
