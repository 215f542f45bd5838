"""Conversion of times of day in a recipient's time zone to UTC datetimes.

A local time that an offset transition skips resolves to the end of the gap. A local time that occurs twice
resolves to its first occurrence.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from datetime import UTC, date, datetime, time, timedelta
from functools import cache, lru_cache
from itertools import count, islice
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

lazy from holidays import country_holidays

from tocsin.models.base import WEEKDAYS, Weekday
from tocsin.models.workflows import Frequency, SendWindow

_DAY = timedelta(days=1)


class TimeRange(NamedTuple):
    """A daily range from `start` up to `end`. It ends on the next day if `end` is not later than `start`."""

    start: str
    end: str


class SendTime(NamedTuple):
    send_at: datetime
    is_outside_quiet_hours: bool


def _to_naive_local(at: datetime, time_zone: str) -> datetime:
    return at.astimezone(ZoneInfo(time_zone)).replace(tzinfo=None)


@lru_cache(8192)
def resolve_local_time(day: date, time_of_day: str, time_zone: str) -> datetime:
    local = datetime.combine(day, time.fromisoformat(time_of_day))
    first, second = (local.replace(tzinfo=ZoneInfo(time_zone), fold=fold).astimezone(UTC) for fold in (0, 1))
    if first <= second:
        return first
    gap = range(int(second.timestamp()), int(first.timestamp()) + 1)
    index = bisect_left(
        gap, local, key=lambda timestamp: _to_naive_local(datetime.fromtimestamp(timestamp, UTC), time_zone)
    )
    return datetime.fromtimestamp(gap[index], UTC)


def _iter_dates(since: datetime, time_zone: str) -> Iterator[date]:
    """Yield local dates from the day before `since`, because that day's range may extend past midnight."""
    previous_day = _to_naive_local(since, time_zone).date() - _DAY
    return (previous_day + offset * _DAY for offset in count())


def _iter_intervals(
    hours: TimeRange, time_zone: str, since: datetime, includes_day: Callable[[date], bool] | None = None
) -> Iterator[tuple[datetime, datetime]]:
    """Yield the start and end of each daily occurrence of `hours`, clipped to start at `since` or later."""
    for day in filter(includes_day, _iter_dates(since, time_zone)):
        end = resolve_local_time(day if hours.start < hours.end else day + _DAY, hours.end, time_zone)
        if end > since and end > (start := resolve_local_time(day, hours.start, time_zone)):
            yield max(start, since), end


def skip_quiet_hours(now: datetime, quiet_hours: TimeRange | None, time_zone: str) -> datetime:
    """Return the earliest time at or after `now` that is outside `quiet_hours`."""
    for start, end in _iter_intervals(quiet_hours, time_zone, now) if quiet_hours else ():
        if start > now:
            break
        now = end  # Check the next interval too: an offset transition can make two intervals adjacent.
    return now


@cache
def _load_holiday_calendar(country: str) -> Any:
    return country_holidays(country.upper())


def is_open_on(window: SendWindow, day: date) -> bool:
    if day in window.except_ or (window.days and WEEKDAYS[day.weekday()] not in window.days):
        return False
    if not window.country:
        return True
    calendar = _load_holiday_calendar(window.country)
    if window.except_holidays and day in calendar:
        return False
    # Some countries declare a weekend day a working day to compensate for a holiday.
    return bool(window.days) or not calendar.is_weekend(day) or day in calendar.weekend_workdays


def find_send_time(
    now: datetime, window: SendWindow, quiet_hours: TimeRange | None, time_zone: str
) -> SendTime:
    """Return the earliest time at or after `now` that is inside `window` and outside `quiet_hours`.

    If `quiet_hours` cover the entire window, return the earliest time inside `window`.
    """
    hours = TimeRange(window.start, window.end)
    intervals = _iter_intervals(hours, time_zone, now, lambda day: is_open_on(window, day))
    # The window and the quiet hours repeat daily, so three intervals of the window are enough: the remainder
    # of the current interval, and two more because a UTC offset transition can affect one of them.
    starts = []
    for start, end in islice(intervals, 3):
        if (send_at := skip_quiet_hours(start, quiet_hours, time_zone)) < end:
            return SendTime(send_at, is_outside_quiet_hours=True)
        starts.append(start)
    return SendTime(starts[0], is_outside_quiet_hours=False)


def get_next_digest_time(
    after: datetime, frequency: Frequency, digest_time: str, weekday: Weekday, time_zone: str
) -> datetime:
    times = [f"{hour:02}:00" for hour in range(24)] if frequency == "hourly" else [digest_time]
    candidates = (
        resolve_local_time(day, time_of_day, time_zone)
        for day in _iter_dates(after, time_zone)
        if frequency != "weekly" or WEEKDAYS[day.weekday()] == weekday
        for time_of_day in times
    )
    return next(due_at for due_at in candidates if due_at > after)


def get_next_local_time(since: datetime, local_time: str, time_zone: str) -> datetime:
    """Resolve `local_time`, which is either a local date and time or a time of day.

    A time of day resolves to its first occurrence in or after the minute of `since`.
    """
    iso_date, _, time_of_day = local_time.rpartition("T")
    if iso_date:
        return resolve_local_time(date.fromisoformat(iso_date), time_of_day, time_zone)
    since = since.replace(second=0, microsecond=0)
    candidates = (resolve_local_time(day, time_of_day, time_zone) for day in _iter_dates(since, time_zone))
    return next(due_at for due_at in candidates if due_at >= since)
