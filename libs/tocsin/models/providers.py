"""Providers, the secrets of webhook endpoints, and the development sandbox."""

from datetime import timedelta
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from tocsin.models.base import Channel, Delay, Id, Json, Key, Model, Rate, Timestamp
from tocsin.models.content import Content


def _validate_not_zero(delay: timedelta) -> timedelta:
    if not delay:
        raise ValueError("a retry delay must be at least 1ms")
    return delay


class RetryPolicy(Model):
    """Retry settings. Omitted fields use the channel's defaults."""

    attempts: int | None = Field(
        default=None, ge=1, le=100, description="The maximum number of attempts, including the first."
    )
    first_delay: Annotated[Delay, AfterValidator(_validate_not_zero)] | None = None
    max_delay: Annotated[Delay, AfterValidator(_validate_not_zero)] | None = None

    @model_validator(mode="after")
    def _validate_delay_order(self) -> Self:
        if self.first_delay and self.max_delay and self.max_delay < self.first_delay:
            raise ValueError("`max_delay` cannot be less than `first_delay`")
        return self


class Provider(Model):
    channel: Channel
    type: Key
    priority: int = Field(
        default=1,
        ge=0,
        le=1_000_000,
        description="The provider with the lowest value is used first, and the others for failover.",
    )
    settings: Json = Field(default={}, repr=False)
    workspace: Id | None = Field(
        default=None, description="Use the provider only for this workspace and its children."
    )
    categories: list[Key] = Field(
        default=[], max_length=100, description="Use the provider only for these categories."
    )
    rate_limit: Rate | None = Field(default=None, description="The limit is shared by all sender processes.")
    retry: RetryPolicy | None = None


class SavedProvider(Provider):
    """A saved provider. `settings` omits the secret fields."""

    key: str
    secrets: list[str] = Field(description="The names of the secret settings that are set.")
    callback_url: str | None = Field(
        default=None, description="The URL to which the provider should send delivery receipts."
    )
    public_key: str | None = Field(
        default=None, description="For Web Push: a browser's `applicationServerKey`."
    )
    error: str | None = Field(
        default=None, description="The configuration error, if the saved provider is unusable."
    )


class Trial(Model):
    """A test message that is sent directly to a provider, bypassing policy and the ledger."""

    to: str = Field(
        default="", max_length=5000, pattern=r"^[^\x00-\x1f\x7f]*$", description="The destination address."
    )
    recipient: Id | None = Field(
        default=None, description="For a webhook, the recipient whose secret signs the request."
    )


class TrialResult(Model):
    outcome: Literal["accepted", "retry", "rejected", "unknown", "skipped"]
    error: str | None = None
    provider_message_id: str | None = None


class EndpointSecret(Model):
    secret: str
    overlap_until: Timestamp | None = Field(
        default=None, description="Requests are also signed with the previous secrets until this time."
    )


class Rotation(Model):
    overlap: Delay = Field(
        default=timedelta(hours=24),
        description="How long requests are also signed with the previous secrets.",
    )


class SandboxItem(Model):
    message_id: str
    recipient: str
    channel: Channel
    to: list[str]
    content: Content
    unsubscribe_url: str | None = None
    at: Timestamp
