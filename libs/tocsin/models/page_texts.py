"""The English texts of recipients' pages, and the type of a tenant's overrides of them."""

import re
from functools import partial
from typing import TYPE_CHECKING, Annotated, TypedDict

from pydantic import AfterValidator, FailFast, Field
from pydantic_core import to_json

from tocsin.models.base import Locale, MaxEntries
from tocsin.models.channels import CHANNEL_SPECS

PLACEHOLDER = re.compile(r"\{(\w+)\}")

# After changing a text, update its entry in each catalog in libs/tocsin_runtime/translations.
ENGLISH_TEXTS = {
    "title": "Notification preferences",
    "introduction": "Choose what {sender} sends you, and on which channels.",
    "recipient_note": "These preferences are for {addresses}.",
    "workspace_note": "Your choices here apply only to messages from {workspace}.",
    "save": "Save preferences",
    "saved": "Your preferences are saved.",
    "loading": "Loading…",
    "retry": "Try again",
    "topics": "Topics",
    "topic": "Topic",
    "no_topics": "There are no topics to choose from yet.",
    "other_channels": "Getting messages at another address or number? Show more settings",
    "switch_label": "{topic} by {channel}",
    "state_on": "All",
    "state_mixed": "Some",
    "state_off": "None",
    "required_note": "Always sent, because these messages are essential to your account.",
    "consent_note": "Marketing by {channels} is not sent without your consent, below.",
    "locked_note": "The setting for {channels} cannot be changed.",
    "digest": "Email frequency",
    "digest_label": "How often to email {topic}",
    "digest_off": "Right away",
    "digest_hourly": "Hourly digest",
    "digest_daily": "Daily digest",
    "digest_weekly": "Weekly digest",
    "digest_mixed": "Varies",
    "digest_note": "Some of these emails are never held for a digest.",
    "suppressed_warning": "{channel}: messages to your address are blocked. Contact us to get them again.",
    "stop_warning": "{channel}: you replied STOP to one of our numbers. To undo that, text START to it.",
    "quiet_hours": "Quiet hours",
    "quiet_hours_note": "During quiet hours, messages by {channels} wait, unless they are urgent.",
    "quiet_hours_switch": "Do not disturb",
    "quiet_hours_start": "From",
    "quiet_hours_end": "To",
    "time_zone": "Time zone",
    "marketing": "Marketing",
    "marketing_note": "Offers and news are sent only with your consent, which you can withdraw at any time.",
    "marketing_label": "Marketing by {channel}",
    "error_not_saved": "Nothing was saved.",
    "error_outdated": "The available choices have changed. Check them, and save again.",
    "error_locked": "“{choice}” cannot be changed at the moment.",
    "error_quiet_hours": "Quiet hours need a start time and a different end time.",
    "error_link_title": "This link does not work",
    "error_link": "This link is incomplete or no longer valid. Use the one in your latest message.",
    "error_unavailable_title": "Something went wrong",
    "error_unavailable": "Please try again in a few minutes.",
    "unsubscribe": "Unsubscribe",
    "unsubscribe_title": "Unsubscribe?",
    "unsubscribe_question": "{sender} will stop sending you:",
    "unsubscribed_title": "You are unsubscribed",
    "unsubscribed": "{sender} will no longer send you:",
    "unsubscribe_topic": "Email about {topic}",
    "unsubscribe_marketing": "Marketing email",
    "unsubscribe_all": "All optional email",
    "unsubscribe_required_title": "These emails cannot be turned off",
    "unsubscribe_required": "Email about {topic} is always sent, because it is essential to your account.",
    "change_preferences": "Change your preferences",
    **{f"channel_{name}": spec.label for name, spec in CHANNEL_SPECS.items() if spec.is_recipient_facing},
}

_MAX_OVERRIDES_BYTES = 128 * 1024


def _validate_placeholders(english_text: str, text: str) -> str:
    allowed_names = PLACEHOLDER.findall(english_text)
    for name in PLACEHOLDER.findall(text):
        if name not in allowed_names:
            allowed = ", ".join(f"{{{name}}}" for name in allowed_names) or "none"
            raise ValueError(f"unknown placeholder {{{name}}}; this text's placeholders are: {allowed}")
    return text


def _validate_size[T](overrides: T) -> T:
    if len(to_json(overrides)) > _MAX_OVERRIDES_BYTES:
        raise ValueError("the texts of all locales together are limited to 128 KiB")
    return overrides


if TYPE_CHECKING:
    PageTexts = dict[str, str]
else:
    # Unlike a dict, a TypedDict lists its keys in the schemas, and `from_stored` ignores its unknown keys.
    PageTexts = TypedDict(
        "PageTexts",
        {
            key: Annotated[
                str,
                Field(min_length=1, max_length=500, description=text),
                AfterValidator(partial(_validate_placeholders, text)),
            ]
            for key, text in ENGLISH_TEXTS.items()
        },
        total=False,
    )

# Each unknown key causes a validation error, so their number is limited first.
_LocaleTexts = Annotated[PageTexts, MaxEntries(500)]
PageTextOverrides = Annotated[
    dict[Locale, _LocaleTexts], FailFast(), MaxEntries(100), AfterValidator(_validate_size)
]
