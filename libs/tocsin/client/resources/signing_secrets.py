"""The secrets that sign webhook deliveries and `fetch` requests."""

from datetime import timedelta

from tocsin.client.calls import ApiCall, build_path, drop_none
from tocsin.client.transports import CallGroup, Transport, operation
from tocsin.models.providers import EndpointSecret


class EndpointsResource[Mode: Transport](CallGroup[Mode]):
    @operation
    def get(self, recipient: str) -> ApiCall[EndpointSecret]:
        """Return the secret that signs the webhooks of `recipient`."""
        return ApiCall("GET", build_path("endpoints", recipient), EndpointSecret)

    @operation
    def rotate(self, recipient: str, *, overlap: timedelta | str | None = None) -> ApiCall[EndpointSecret]:
        url_path = build_path("endpoints", recipient, "rotate")
        return ApiCall("POST", url_path, EndpointSecret, drop_none(overlap=overlap), idempotent=False)


class FetchSecretResource[Mode: Transport](CallGroup[Mode]):
    """The secret that signs the requests of `fetch` steps."""

    @operation
    def get(self) -> ApiCall[EndpointSecret]:
        return ApiCall("GET", build_path("fetch-secret"), EndpointSecret)

    @operation
    def rotate(self, *, overlap: timedelta | str | None = None) -> ApiCall[EndpointSecret]:
        url_path = build_path("fetch-secret", "rotate")
        return ApiCall("POST", url_path, EndpointSecret, drop_none(overlap=overlap), idempotent=False)
