"""Construction of `PreferencesView`, the resolved preferences that a settings page displays."""

from tocsin.models.base import CHANNELS, Json
from tocsin.models.policy import Category, CategoryText
from tocsin.models.preferences import CategoryView, PreferencesView, QuietHours
from tocsin.models.settings import TenantSettings
from tocsin_policy.evaluation.context import RecipientContext
from tocsin_policy.preferences.resolution import resolve_channel, resolve_digest, resolve_quiet_hours
from tocsin_policy.preferences.schema import PreferenceSchema
from tocsin_runtime.definitions.locale_matching import rank_translations


def translate_category(category: Category, locale: str | None) -> CategoryText:
    """Return each text of `category` from the translation closest to `locale` that has it."""
    texts: list[CategoryText] = [category]
    if locale and category.locales:
        tags = rank_translations(locale, tuple(category.locales), category.default_locale)
        texts = [*(category.locales[tag] for tag in tags), category]
    return CategoryText(
        title=next((text.title for text in texts if text.title), None),
        description=next((text.description for text in texts if text.description), None),
    )


def is_category_hidden(category: str, schema: PreferenceSchema, recipient: RecipientContext) -> bool:
    # A recipient who used the category's unsubscribe link must be able to undo that.
    return schema.categories[category].hidden and not any(
        layer.is_personal and category in layer.document.get("categories", ()) for layer in recipient.layers
    )


def _build_category_view(
    category: str, schema: PreferenceSchema, recipient: RecipientContext, settings: TenantSettings
) -> CategoryView:
    workflows, is_required = schema.workflows_by_category.get(category, []), schema.is_required(category)
    used_channels = {channel for workflow in workflows for channel in workflow.channels}
    digests = [
        workflow.digest
        for workflow in workflows
        if "email" in workflow.channels and workflow.digest != "never"
    ]
    if is_required or (workflows and all(workflow.digest == "never" for workflow in workflows)):
        default_digest = "never"
    else:
        default_digest = next((digest for digest in digests if digest != "off"), "off")
    text = translate_category(schema.categories[category], recipient.profile.get("locale"))
    return CategoryView(
        category=category,
        title=text.title,
        description=text.description,
        hidden=is_category_hidden(category, schema, recipient),
        workflows=[workflow.key for workflow in workflows if workflow.is_listed],
        required=is_required,
        marketing=any(workflow.is_marketing for workflow in workflows),
        digest=resolve_digest(recipient.layers, None, category, default_digest).value,
        digestible=bool(digests) and not is_required,
        channels={
            channel: is_required or resolve_channel(recipient.layers, None, category, channel).value
            for channel in CHANNELS
            if channel in used_channels or channel in settings.switchable_channels
        },
        used_channels=[channel for channel in CHANNELS if channel in used_channels],
    )


def build_view(
    document: Json, schema: PreferenceSchema, recipient: RecipientContext, settings: TenantSettings
) -> PreferencesView:
    quiet_hours = resolve_quiet_hours(recipient.layers).value
    return PreferencesView(
        data=document,
        workspace=recipient.workspace["id"] if recipient.workspace else None,
        categories=[_build_category_view(name, schema, recipient, settings) for name in schema.categories],
        channels=settings.switchable_channels,
        time_zone=recipient.time_zone,
        quiet_hours=quiet_hours and QuietHours(**quiet_hours._asdict()),
    )
