"""Evaluates the policy rules for each kind of message that a recipient can get."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from tocsin.models.base import CHANNELS, Channel
from tocsin.models.channels import CHANNEL_SPECS
from tocsin.models.settings import TenantSettings
from tocsin.models.workflows import Workflow
from tocsin_events import ids
from tocsin_events.envelope import BUILT_IN_VERSION, Envelope
from tocsin_policy.evaluation import rules
from tocsin_policy.evaluation.context import EvaluationContext, RecipientContext
from tocsin_policy.evaluation.loader import load_contexts
from tocsin_policy.preferences.resolution import resolve_digest
from tocsin_policy.preferences.schema import PreferenceSchema, SchemaWorkflow
from tocsin_runtime.database.transaction import Transaction

_RECIPIENT_CHANNELS = [channel for channel in CHANNELS if CHANNEL_SPECS[channel].is_recipient_facing]
_SELECT_CAMPAIGN_WORKFLOWS = """
SELECT body ->> 'workflow' FROM (
    SELECT DISTINCT ON (name) body FROM copies WHERE tenant = $1 AND kind = 'campaign'
    ORDER BY name, version DESC) AS latest
WHERE (body -> 'marketing')::bool
"""
_ANY_MARKETING = SchemaWorkflow("", "", set(), is_marketing=True)
"""Stands for marketing in general, to evaluate a channel regardless of the workflows that use it."""


class MessageForecast(NamedTuple):
    """How the rules treat the messages of one workflow on one channel."""

    is_marketing: bool
    has_address: bool
    is_suppressed: bool
    has_opted_out_senders: bool
    lacks_consent: bool
    is_enabled: bool
    """The result of the channel preferences alone."""
    digest: str | None
    """None if the message is never held for a digest."""

    @property
    def is_blocked(self) -> bool:
        """Whether the message is skipped regardless of the channel preferences."""
        return self.is_suppressed or self.lacks_consent

    @property
    def is_sent(self) -> bool:
        return self.is_enabled and not self.is_blocked


@dataclass(frozen=True)
class Forecast:
    recipient: RecipientContext
    settings: TenantSettings
    channels: dict[Channel, MessageForecast]
    """The forecast of a marketing message on each channel."""
    categories: dict[str, dict[Channel, list[MessageForecast]]]
    """The messages of each category by channel, without those for which the recipient has no address."""
    unreachable_channels: dict[str, set[Channel]]
    """The channels of each category for which the recipient's address is missing or suppressed."""


@dataclass(frozen=True)
class ForecastQuery:
    tenant: str
    recipient: str
    workspace: str | None
    schema: PreferenceSchema
    include_channels: Collection[Channel]
    """Channels whose address triggers supply, so the profile's address does not affect their messages."""

    async def load(self, tx: Transaction) -> Forecast:
        campaign_workflows = {key for (key,) in await tx.fetch(_SELECT_CAMPAIGN_WORKFLOWS, self.tenant)}
        messages = [(_ANY_MARKETING, channel) for channel in _RECIPIENT_CHANNELS]
        messages += self._iter_messages(campaign_workflows)
        contexts = [self._build_context(workflow, channel, tx.now) for workflow, channel in messages]
        await load_contexts(tx, contexts)
        recipient, settings = contexts[0].recipient, contexts[0].tenant.settings
        result = Forecast(recipient, settings, {}, defaultdict(dict), defaultdict(set))
        for (workflow, channel), context in zip(messages, contexts, strict=True):
            message = self._evaluate(workflow, context, tx.now)
            if workflow is _ANY_MARKETING:
                result.channels[channel] = message
                continue
            if channel in self.include_channels:
                message = message._replace(is_suppressed=False)
            if message.is_suppressed or not message.has_address:
                result.unreachable_channels[workflow.category].add(channel)
            if message.has_address:
                result.categories[workflow.category].setdefault(channel, []).append(message)
        return result

    def _iter_messages(self, campaign_workflows: Collection[str]) -> Iterator[tuple[SchemaWorkflow, Channel]]:
        for category in self.schema.categories:
            for channel in _RECIPIENT_CHANNELS:
                for workflow in self.schema.workflows_by_category.get(category, ()):
                    if channel in workflow.channels and channel not in workflow.workspace_channels:
                        yield workflow, channel
                        # A campaign makes its runs marketing, but the workflow can still be triggered.
                        if workflow.key in campaign_workflows:
                            yield workflow._replace(is_marketing=True), channel

    def _build_context(self, workflow: SchemaWorkflow, channel: Channel, now: datetime) -> EvaluationContext:
        envelope = Envelope(
            id=ids.generate_id(),
            tenant=self.tenant,
            recipient=self.recipient,
            workspace=self.workspace,
            workflow=workflow.key,
            version=BUILT_IN_VERSION,
            category=workflow.category,
            step=channel,
            channel=channel,
            lane="normal",
            accepted_at=now,
            marketing=workflow.is_marketing,
            address_source="profile",
        )
        return EvaluationContext(envelope, Workflow.model_construct(steps=[]))

    def _evaluate(
        self, workflow: SchemaWorkflow, context: EvaluationContext, now: datetime
    ) -> MessageForecast:
        channel, digest = context.envelope.channel, None
        if channel == "email" and workflow.digest != "never" and not context.is_required:
            layers = context.recipient.layers
            digest = resolve_digest(layers, workflow.key, workflow.category, workflow.digest).value
        is_fetched = workflow.fetches_addresses and CHANNEL_SPECS[channel].address is not None
        return MessageForecast(
            is_marketing=workflow.is_marketing,
            has_address=is_fetched
            or channel in self.include_channels
            or not rules.check_address(context, now),
            is_suppressed=bool(rules.check_suppression(context, now)),
            has_opted_out_senders=bool(context.list_opted_out_senders(now)),
            lacks_consent=bool(rules.check_consent(context, now)),
            is_enabled=not rules.check_channel_preference(context, now),
            digest=digest,
        )
