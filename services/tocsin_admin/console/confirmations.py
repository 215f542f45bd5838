"""Confirmation pages, which show how many messages and failures a destructive action will affect."""

import asyncio
from datetime import datetime, timedelta

from fastapi import Response

from tocsin.models.base import Json, format_duration, parse_duration
from tocsin.models.settings import MIN_RETENTION, TenantSettings
from tocsin.models.statuses import PENDING_STATUSES
from tocsin_admin.api_client import build_path
from tocsin_admin.console.request_context import ConsoleRequest

_CONFIRMED_FIELD = "confirmed"
_MAX_CLOCK_JUMP = timedelta(days=7)

# Messages held for these reasons have not started their step, so discarding a pause does not cancel them.
_UNSTARTED_REASONS = ("delay", "retried")


def needs_confirmation(console: ConsoleRequest) -> bool:
    """Return whether the posted form lacks _CONFIRMED_FIELD, so that a confirmation page must be shown.

    Return False for a session without the `manage` scope, because the API rejects its action.
    """
    return "manage" in console.scopes and not console.form.get_text(_CONFIRMED_FIELD)


async def render_confirmation(console: ConsoleRequest, template: str, **context: object) -> Response:
    """Render `template` with a form that posts the same fields again, plus _CONFIRMED_FIELD."""
    fields = [(name, value) for name, values in console.form.items() for value in values]
    return await console.render_page(template, fields=[*fields, (_CONFIRMED_FIELD, "on")], **context)


async def render_discard_confirmation(console: ConsoleRequest, pause: Json) -> Response:
    """Render the counts of all pending messages in the scope of `pause`, which a discard would cancel."""
    filters = {name: pause.get(name) for name in ("workflow", "channel", "trigger_id")}
    if pause.get("campaign") and not pause.get("workflow"):  # The ledger does not store the campaign.
        campaign = await console.api.find(build_path("campaigns", pause["campaign"]))
        filters["workflow"] = campaign and campaign["workflow"]
    stats = await console.api.get("/stats", **filters)
    held_counts = stats["reasons"].get("held", {})
    unstarted_count = sum(held_counts.pop(reason, 0) for reason in _UNSTARTED_REASONS)
    rows = [(f"Held: {reason.replace('_', ' ')}", count) for reason, count in held_counts.items()]
    rows += [(status.capitalize(), stats["counts"].get(status, 0)) for status in ("queued", "retrying")]
    return await render_confirmation(
        console,
        "confirm_discard.html",
        pause=pause,
        rows=sorted((row for row in rows if row[1]), key=lambda row: row[::-1], reverse=True),
        total_count=sum(count for _, count in rows),
        unstarted_count=unstarted_count,
    )


def _parse_retention(text: str | None) -> timedelta | None:
    """Parse `text` as a retention period. An empty `text` means the default retention.

    Return None for an invalid value, which the API rejects when the settings are saved.
    """
    try:
        retention = parse_duration(text) if text else TenantSettings().retention
    except ValueError:
        return None
    return retention if retention >= MIN_RETENTION else None


async def _count_history(console: ConsoleRequest, cutoff: str) -> list[tuple[str, int]]:
    """Return the labels and counts of the tenant's history up to the timestamp `cutoff`."""
    stats, failures = await asyncio.gather(
        console.api.get("/stats", until=cutoff), console.api.get("/failures/count", until=cutoff)
    )
    finished_count = sum(count for status, count in stats["counts"].items() if status not in PENDING_STATUSES)
    return [("Finished messages", finished_count), ("Failures, with their payloads", failures["count"])]


async def render_clock_confirmation(console: ConsoleRequest, target: datetime) -> Response | None:
    """Return a confirmation page if `target` expires the tenant's history or is over _MAX_CLOCK_JUMP away."""
    jump, rows = target - console.runtime.clock.now(), []
    if jump > timedelta(0) and console.tenant_name is not None:
        retention = parse_duration((await console.api.get("/settings"))["retention"])
        rows = await _count_history(console, (target - retention).isoformat())
    if abs(jump) <= _MAX_CLOCK_JUMP and not any(count for _, count in rows):
        return None
    return await render_confirmation(
        console,
        "confirm_clock.html",
        target=target.isoformat(),
        day_count=round(jump / timedelta(days=1)),
        rows=rows,
    )


async def render_retention_confirmation(console: ConsoleRequest, new_text: str | None) -> Response | None:
    """Return a confirmation page if `new_text` shortens the tenant's retention period, or else None."""
    old_text = (await console.api.get("/settings"))["retention"]
    retention = _parse_retention(new_text)
    if retention is None or retention >= parse_duration(old_text):
        return None
    cutoff = (console.runtime.clock.now() - retention).isoformat()
    return await render_confirmation(
        console,
        "confirm_retention.html",
        old_retention=old_text,
        new_retention=format_duration(retention),
        cutoff=cutoff,
        rows=await _count_history(console, cutoff),
    )
