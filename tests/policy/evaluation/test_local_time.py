"""Local time calculations, compared with a brute-force search over each minute."""

from datetime import UTC, date, datetime, timedelta
from itertools import islice
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tocsin.models.base import WEEKDAYS, parse_timestamp
from tocsin.models.workflows import SendWindow
from tocsin_policy.evaluation.local_time import (
    TimeRange,
    find_send_time,
    get_next_digest_time,
    get_next_local_time,
    is_open_on,
    skip_quiet_hours,
)

MINUTE, DAY = timedelta(minutes=1), timedelta(days=1)
ZONE_TRANSITIONS = [
    ("America/New_York", "2026-03-08T07:00Z"),
    ("America/New_York", "2026-11-01T06:00Z"),
    ("Europe/London", "2026-10-25T01:00Z"),
    ("Australia/Lord_Howe", "2026-04-04T15:00Z"),  # A 30-minute transition.
    ("Australia/Lord_Howe", "2026-10-03T15:30Z"),
    ("Pacific/Chatham", "2026-09-26T14:00Z"),  # UTC+12:45.
    ("America/Santiago", "2026-09-06T04:00Z"),  # A transition at midnight.
    ("America/Santiago", "2026-04-05T03:00Z"),
    ("America/St_Johns", "2010-11-07T02:31Z"),  # A transition to the previous date.
    ("Pacific/Apia", "2011-12-30T10:00Z"),  # A transition that skips a day.
    ("Asia/Kathmandu", "2026-06-01T00:00Z"),
    ("Asia/Kolkata", "2026-06-01T00:00Z"),
]


@st.composite
def generate_zone_and_time(draw):
    zone, transition = draw(st.sampled_from(ZONE_TRANSITIONS))
    minutes = draw(st.integers(-150, 90) | st.integers(-3000, 300))
    return zone, parse_timestamp(transition) + minutes * MINUTE


hours = st.integers(0, 3) | st.integers(0, 23)
times = st.builds("{:02}:{:02}".format, hours, st.sampled_from([0, 15, 30, 45, 59]))
quiet_hours = st.builds(TimeRange, times, times).filter(lambda hours: hours.start != hours.end)


def iter_minutes(now, zone):
    """Yield each UTC minute from `now`, with the local time in `zone` at the previous and at that minute.

    Each local time is a running maximum, so it does not decrease when a UTC offset transition sets clocks
    back.
    """
    at, local_time = now - 180 * MINUTE, datetime.min  # noqa: DTZ901
    while True:
        previous_local_time, local_time = (
            local_time,
            max(local_time, at.astimezone(ZoneInfo(zone)).replace(tzinfo=None)),
        )
        if at >= now:
            yield at, previous_local_time, local_time
        at += MINUTE


def get_range_start_date(local_time, hours):
    """Return the start date of the occurrence of `hours` that contains `local_time`, or None."""
    time = f"{local_time.hour:02}:{local_time.minute:02}"
    if hours.start <= time and (time < hours.end or hours.end <= hours.start):
        return local_time.date()
    return local_time.date() - DAY if time < hours.end <= hours.start else None


@given(generate_zone_and_time(), quiet_hours)
def test_quiet_hours_end_at_the_first_minute_outside_them(zone_and_time, quiet):
    zone, now = zone_and_time
    expected = next(
        at for at, _, local_time in iter_minutes(now, zone) if not get_range_start_date(local_time, quiet)
    )
    assert skip_quiet_hours(now, quiet, zone) == expected


@given(
    generate_zone_and_time(),
    times,
    times,
    st.sets(st.sampled_from(WEEKDAYS), min_size=4),
    st.none() | quiet_hours,
)
def test_send_time_is_first_window_minute_outside_quiet_hours(zone_and_time, start, end, days, quiet):
    zone, now = zone_and_time
    window_minutes = []
    for at, _, local_time in islice(iter_minutes(now, zone), 8 * 1440):
        if (day := get_range_start_date(local_time, TimeRange(start, end))) and WEEKDAYS[
            day.weekday()
        ] in days:
            if not (quiet and get_range_start_date(local_time, quiet)):
                expected = at, True
                break
            window_minutes.append(at)
    else:
        expected = window_minutes[0], False
    assert find_send_time(now, SendWindow(start=start, end=end, days=[*days]), quiet, zone) == expected


@given(
    generate_zone_and_time(), st.sampled_from(["hourly", "daily", "weekly"]), times, st.sampled_from(WEEKDAYS)
)
def test_digest_is_due_at_first_occurrence_of_its_local_time(zone_and_time, frequency, time, weekday):
    zone, now = zone_and_time

    def is_due(local):
        if frequency == "hourly":
            return local.minute == 0
        is_digest_day = frequency == "daily" or WEEKDAYS[local.weekday()] == weekday
        return is_digest_day and f"{local.hour:02}:{local.minute:02}" == time

    expected = next(
        at
        for at, previous_local_time, local_time in iter_minutes(now + MINUTE, zone)
        if any(
            is_due(local_time - offset * MINUTE)
            for offset in range((local_time - previous_local_time) // MINUTE)
        )
    )
    assert get_next_digest_time(now, frequency, time, weekday, zone) == expected


@pytest.mark.parametrize(
    ("since", "local_time", "expected"),
    [
        ("2026-10-28T03:30:20Z", "09:00", "2026-10-28T03:30Z"),
        ("2026-10-28T03:31:00Z", "09:00", "2026-10-29T03:30Z"),
        ("2026-10-28T03:31:00Z", "2026-11-02T09:00", "2026-11-02T03:30Z"),
    ],
)
def test_campaign_local_time_resolves_in_recipient_time_zone(since, local_time, expected):
    assert get_next_local_time(parse_timestamp(since), local_time, "Asia/Kolkata") == parse_timestamp(
        expected
    )


@pytest.mark.parametrize(
    ("window", "day", "is_open"),
    [
        ({"country": "IL"}, "2026-11-01", True),  # A Sunday.
        ({"country": "IL"}, "2026-10-30", False),
        ({"country": "de"}, "2026-12-25", True),
        ({"country": "DE", "except_holidays": True}, "2026-12-25", False),
        ({"country": "DE", "days": ["sat"]}, "2026-10-31", True),
        ({"except": ["2026-10-30"]}, "2026-10-30", False),
    ],
)
def test_send_window_applies_weekends_holidays_and_excluded_dates(window, day, is_open):
    assert is_open_on(SendWindow.model_validate(window), date.fromisoformat(day)) == is_open


def test_send_window_skips_a_year_of_excluded_dates():
    excluded_dates = [date(2026, 1, 1) + days * DAY for days in range(365)]
    window = SendWindow.model_validate({"start": "09:00", "end": "17:00", "except": excluded_dates})
    due, _ = find_send_time(datetime(2026, 1, 1, tzinfo=UTC), window, None, "UTC")
    assert due == datetime(2027, 1, 1, 9, tzinfo=UTC)
