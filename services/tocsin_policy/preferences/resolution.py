"""Resolution of preferences. The first layer that sets a value takes precedence."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tocsin.models.base import Json
from tocsin_policy.evaluation.local_time import TimeRange


class PreferenceLayer(NamedTuple):
    """The preference document of a recipient, a workspace or the tenant."""

    name: str
    document: Json
    is_personal: bool = False
    """True for a recipient's document. Only these documents can grant marketing consent."""


class ResolvedPreference(NamedTuple):
    value: Any
    rule: str
    """The layer and the field that set `value`, such as `tenant: channels.sms`."""


def _iter_sections(
    layers: Sequence[PreferenceLayer], workflow: str | None, category: str
) -> Iterator[tuple[str, Json]]:
    """Yield the rule prefix and the content of each applicable section, highest precedence first."""
    for name, document, _ in layers:
        if section := document.get("workflows", {}).get(workflow):
            yield f"{name}: workflows.{workflow}.", section
        if section := document.get("categories", {}).get(category):
            yield f"{name}: categories.{category}.", section
        yield f"{name}: ", document


def resolve_channel(
    layers: Sequence[PreferenceLayer], workflow: str | None, category: str, channel: str
) -> ResolvedPreference:
    for prefix, section in _iter_sections(layers, workflow, category):
        if (is_enabled := section.get("channels", {}).get(channel)) is not None:
            return ResolvedPreference(is_enabled, f"{prefix}channels.{channel}")
    return ResolvedPreference(True, "on by default")


def resolve_digest(
    layers: Sequence[PreferenceLayer], workflow: str | None, category: str, default: str
) -> ResolvedPreference:
    """Resolve the digest frequency. `default` is the workflow's `digest` option."""
    if default == "never":
        return ResolvedPreference("off", "workflow: digest")
    for prefix, section in _iter_sections(layers, workflow, category):
        if "digest" in section:
            return ResolvedPreference(section["digest"], f"{prefix}digest")
    return ResolvedPreference(default, "workflow: digest")


def resolve_consent(layers: Sequence[PreferenceLayer], channel: str) -> ResolvedPreference:
    for name, document, is_personal in layers:
        if is_personal and (is_granted := document.get("marketing", {}).get(channel)) is not None:
            return ResolvedPreference(is_granted, f"{name}: marketing.{channel}")
    return ResolvedPreference(False, f"marketing requires marketing.{channel} in the recipient's preferences")


def resolve_quiet_hours(layers: Sequence[PreferenceLayer]) -> ResolvedPreference:
    """Resolve to a `TimeRange` or None. A layer with equal `start` and `end` disables quiet hours."""
    for name, document, _ in layers:
        if hours := document.get("quiet_hours"):
            value = TimeRange(**hours) if hours["start"] != hours["end"] else None
            return ResolvedPreference(value, f"{name}: quiet_hours")
    return ResolvedPreference(None, "no quiet hours")


def resolve_time_zone(layers: Sequence[PreferenceLayer]) -> str | None:
    """Return the time zone that the recipient chose, if any."""
    return next((layer.document["time_zone"] for layer in layers if "time_zone" in layer.document), None)
