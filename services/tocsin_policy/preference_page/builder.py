"""Converts a forecast to the controls and texts of a preference page."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tocsin.models.base import CHANNELS, Channel
from tocsin.models.channels import CHANNEL_SPECS
from tocsin.models.preference_page import (
    ChannelSwitch,
    ConsentSwitch,
    DigestSelect,
    PageCategory,
    PageChannel,
    PreferencePage,
)
from tocsin.models.preferences import QuietHours
from tocsin.utils.labels import format_label
from tocsin_policy.preference_page.forecast import Forecast, MessageForecast
from tocsin_policy.preferences.resolution import resolve_quiet_hours
from tocsin_policy.preferences.schema import PreferenceSchema
from tocsin_policy.preferences.views import is_category_hidden, translate_category
from tocsin_runtime.translations import Translation, select_locale
from tocsin_runtime.validation.address_masks import mask_address

# A webhook is a program's endpoint. Offering it would show internal categories to every recipient.
_INLINE_ADDRESS_CHANNELS = [name for name in CHANNELS if CHANNEL_SPECS[name].address and name != "webhook"]


@dataclass(frozen=True)
class PageBuilder:
    forecast: Forecast
    schema: PreferenceSchema
    translation: Translation
    desired_locales: Sequence[str]
    """The reader's locales, most preferred first. A category can have a language that the page lacks."""
    include_hidden: bool

    def build_page(self) -> PreferencePage:
        recipient, translation = self.forecast.recipient, self.translation
        categories = [
            category
            for category in map(self._build_category, self.forecast.categories)
            if self.include_hidden or not category.hidden
        ]
        listed_channels = {switch.channel for category in categories for switch in category.channels}
        quiet_hours = resolve_quiet_hours(recipient.layers).value
        return PreferencePage(
            locale=translation.locale,
            direction=translation.direction,
            texts=translation.texts,
            workspace=recipient.workspace["id"] if recipient.workspace else None,
            notes=[*self._iter_scope_notes()],
            warnings=[*self._iter_warnings()],
            channels=[
                PageChannel(channel=channel, label=self._get_label(channel))
                for channel in self.forecast.channels
                if channel in listed_channels
            ],
            other_channels=self._list_other_channels(),
            categories=categories,
            marketing=[*self._iter_consent_switches()],
            quiet_hours=quiet_hours and QuietHours(**quiet_hours._asdict()),
            quiet_hours_note=self._format_note(
                "quiet_hours_note",
                filter(self._list_messages, self.forecast.settings.interrupting_channels),
            ),
            time_zone=recipient.time_zone,
        )

    def _list_other_channels(self) -> list[Channel]:
        """Return the channels that would get an editable switch if a trigger supplied their address."""
        forecast = self.forecast
        channels = {
            channel
            for key, unreachable in forecast.unreachable_channels.items()
            if not self.schema.is_required(key)
            and (self.include_hidden or not is_category_hidden(key, self.schema, forecast.recipient))
            for channel in unreachable.intersection(forecast.settings.switchable_channels)
        }
        return [channel for channel in _INLINE_ADDRESS_CHANNELS if channel in channels]

    def _get_label(self, channel: Channel) -> str:
        return self.translation.texts[f"channel_{channel}"]

    def _list_messages(self, channel: Channel) -> list[MessageForecast]:
        categories = self.forecast.categories.values()
        return [message for messages in categories for message in messages.get(channel, ())]

    def _format_note(self, key: str, channels: Iterable[Channel]) -> str | None:
        """Return the text `key` about `channels`, or None if there are no channels."""
        labels = [*map(self._get_label, channels)]
        return self.translation.format_text(key, channels=labels) if labels else None

    def _iter_scope_notes(self) -> Iterator[str]:
        profile, workspace = self.forecast.recipient.profile, self.forecast.recipient.workspace
        # Addresses are masked, because an email with the page's link may have been forwarded.
        if addresses := [mask_address(profile[name]) for name in ("email", "phone") if profile.get(name)]:
            yield self.translation.format_text("recipient_note", addresses=addresses)
        if workspace:
            yield self.translation.format_text(
                "workspace_note", workspace=workspace["name"] or workspace["id"]
            )

    def _iter_warnings(self) -> Iterator[str]:
        for channel, message in self.forecast.channels.items():
            if message.is_suppressed or message.has_opted_out_senders:
                key = "suppressed_warning" if message.is_suppressed else "stop_warning"
                yield self.translation.format_text(key, channel=self._get_label(channel))

    def _iter_consent_switches(self) -> Iterator[ConsentSwitch]:
        for channel, general in self.forecast.channels.items():
            is_granted = not general.lacks_consent
            has_marketing = any(message.is_marketing for message in self._list_messages(channel))
            # Email consent is always offered, so that it can be collected before the first campaign.
            is_offered = has_marketing or (channel == "email" and general.has_address)
            if CHANNEL_SPECS[channel].needs_consent and (is_granted or is_offered):
                yield ConsentSwitch(
                    channel=channel,
                    label=self.translation.format_text("marketing_label", channel=self._get_label(channel)),
                    granted=is_granted,
                    editable=is_granted or not general.is_suppressed,
                )

    def _build_category(self, key: str) -> PageCategory:
        definition, messages = self.schema.categories[key], self.forecast.categories[key]
        locale = select_locale(self.desired_locales, tuple(definition.locales), definition.default_locale)
        text = translate_category(definition, locale)
        title, is_required = text.title or format_label(key), self.schema.is_required(key)
        switches = [
            self._build_switch(title, channel, messages[channel], is_required) for channel in messages
        ]
        digests = {message.digest for message in messages.get("email", ())}
        digest = None if is_required else self._build_digest_select(title, digests - {None})
        locked_channels = (
            name for name in messages if name not in self.forecast.settings.switchable_channels
        )
        notes = [
            self.translation.texts["required_note"]
            if is_required
            else self._format_note("locked_note", locked_channels),
            self._format_note(
                "consent_note", (switch.channel for switch in switches if switch.needs_consent)
            ),
            self.translation.texts["digest_note"]
            if digest and digest.value != "off" and None in digests
            else None,
        ]
        return PageCategory(
            category=key,
            title=title,
            description=text.description,
            hidden=is_category_hidden(key, self.schema, self.forecast.recipient),
            required=is_required,
            notes=[note for note in notes if note],
            channels=switches,
            digest=digest,
        )

    def _build_switch(
        self, title: str, channel: Channel, messages: Sequence[MessageForecast], is_required: bool
    ) -> ChannelSwitch:
        sent_count = sum(message.is_sent for message in messages)
        is_switchable = not is_required and channel in self.forecast.settings.switchable_channels
        return ChannelSwitch(
            channel=channel,
            label=self.translation.format_text("switch_label", topic=title, channel=self._get_label(channel)),
            state="on" if sent_count == len(messages) else "mixed" if sent_count else "off",
            editable=is_switchable and not all(message.is_blocked for message in messages),
            needs_consent=any(message.lacks_consent and not message.is_suppressed for message in messages),
        )

    def _build_digest_select(self, title: str, digests: set[str | None]) -> DigestSelect | None:
        if not digests:
            return None
        label = self.translation.format_text("digest_label", topic=title)
        return DigestSelect(label=label, value=digests.pop() if len(digests) == 1 else "mixed")
