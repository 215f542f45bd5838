"""Applies a page's changes to a preference document, and checks that they took effect."""

from tocsin.models.base import Json
from tocsin.models.preference_page import PreferencePage, PreferencePageChange
from tocsin_policy.preference_page.forecast import Forecast
from tocsin_policy.preferences.schema import PreferenceSchema
from tocsin_policy.preferences.store import prune_document
from tocsin_runtime.translations import Translation
from tocsin_runtime.validation.merge_patch import apply_merge_patch

_NO_QUIET_HOURS = {"start": "00:00", "end": "00:00"}


def apply_change(document: Json, change: PreferencePageChange, schema: PreferenceSchema) -> Json:
    """Return `document`, which must be the layer with the highest precedence, with `change` applied."""
    patch = change.model_dump(mode="json", exclude_unset=True)
    patch["categories"] = prune_document(patch.get("categories", {}))
    if "quiet_hours" in patch and not change.quiet_hours:  # Removing the field would inherit quiet hours.
        patch["quiet_hours"] = _NO_QUIET_HOURS
    # Remove the choices for a category's workflows, which would override the change.
    patch["workflows"] = {
        workflow.key: _replace_leaves_with_null(choice)
        for category, choice in patch["categories"].items()
        for workflow in schema.workflows_by_category.get(category, ())
    }
    return prune_document(apply_merge_patch(document, patch))


def _replace_leaves_with_null(value: object) -> Json | None:
    if not isinstance(value, dict):
        return None
    return {name: _replace_leaves_with_null(child) for name, child in value.items()}


def find_conflict(
    change: PreferencePageChange, page: PreferencePage, forecast: Forecast, translation: Translation
) -> str | None:
    """Return a sentence about a part of `change` that is forbidden or has no effect, or None.

    `page` and `forecast` must include the change, since one part can enable another, as consent does.
    """
    outdated_error = translation.texts["error_outdated"]
    categories = {category.category: category for category in page.categories}
    for key, choice in change.categories.items():
        if not (category := categories.get(key)) or (choice.digest and not category.digest):
            return outdated_error
        switches = {switch.channel: switch for switch in category.channels}
        for channel, is_enabled in (choice.channels or {}).items():
            if not (switch := switches.get(channel)):
                return outdated_error
            # An opt-out is accepted even while a suppression or a lack of consent locks the switch.
            can_opt_out = not category.required and channel in forecast.settings.switchable_channels
            if not (switch.editable if is_enabled else can_opt_out):
                return translation.format_text("error_locked", choice=switch.label)
    consent_labels = {switch.channel: switch.label for switch in page.marketing}
    for channel in filter(change.marketing.get, change.marketing):
        if channel not in consent_labels:
            return outdated_error
        if forecast.channels[channel].is_suppressed:
            return translation.format_text("error_locked", choice=consent_labels[channel])
    if change.quiet_hours and not page.quiet_hours:
        return translation.texts["error_quiet_hours"]
    return None
