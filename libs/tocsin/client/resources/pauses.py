"""Pauses. A pause holds the messages that match it until the pause is resumed or discarded."""

from tocsin.client.base_resource import CrudResource, Fields
from tocsin.client.calls import ApiCall, build_path, drop_none
from tocsin.client.transports import Transport, operation
from tocsin.models.policy import Pause, SavedPause


class PausesResource[Mode: Transport](CrudResource[Mode, Pause, SavedPause]):
    _collection, _response_type = "pauses", SavedPause

    @operation
    def add(self, pause: Pause | Fields) -> ApiCall[SavedPause]:
        """Create a pause with a generated key."""
        return ApiCall("POST", build_path("pauses"), SavedPause, pause, idempotent=False)

    @operation
    def discard(self, key: str) -> ApiCall[None]:
        """End the pause and cancel the messages that it holds."""
        return ApiCall("POST", build_path("pauses", key, "discard"), idempotent=False)

    @operation
    def resume(self, key: str, *, rate: str | None = None) -> ApiCall[None]:
        """End the pause `key`, and release its held messages immediately or at `rate`, such as "50/s"."""
        return ApiCall(
            "POST", build_path("pauses", key, "resume"), body=drop_none(rate=rate), idempotent=False
        )
