"""The provider types that a deployment has installed."""

from pydantic import Field

from tocsin.models.base import Channel, Json, Model


class ProviderType(Model):
    type: str
    channels: list[Channel]
    settings_schema: Json = Field(description="The JSON Schema of `settings`. A secret has `writeOnly`.")
