"""Plug-in providers, each with one defect."""

import asyncio

from tocsin_sender.providers import Accepted, DeadAddress, Provider, Rejected, Retry

SECRET = "hunter2-secret"


def raise_error(*_):
    raise RuntimeError(SECRET)


class BasePlugin(Provider):
    channels = ("sms",)

    async def deliver(self, call):
        return Rejected("no")


class EndpointRaises(BasePlugin):
    get_endpoint = raise_error


class EndpointIsNotText(BasePlugin):
    def get_endpoint(self, address):
        return 7


class RedactedValuesRaises(BasePlugin):
    get_redacted_values = raise_error


class ConcurrencyRaises(BasePlugin):
    concurrency = property(raise_error)


class ConcurrencyIsZero(BasePlugin):
    concurrency = 0


class SenderIdRaises(BasePlugin):
    sender_id = property(raise_error)


class SupportsCallbacksRaises(BasePlugin):
    supports_callbacks = property(raise_error)


class SendRaises(BasePlugin):
    async def send(self, *_, **__):
        raise_error()


class SendReturnsNone(BasePlugin):
    async def send(self, *_, **__):
        return None


class SendHangs(BasePlugin):
    async def send(self, *_, **__):
        await asyncio.Future()


class DeliverIsCancelled(BasePlugin):
    async def deliver(self, call):
        raise asyncio.CancelledError


class DeliverCancelsItsTask(BasePlugin):
    async def deliver(self, call):
        asyncio.current_task().cancel()
        await asyncio.Future()


class DeliverExits(BasePlugin):
    async def deliver(self, call):
        raise SystemExit(SECRET)


class RetryAfterIsText(BasePlugin):
    async def deliver(self, call):
        return Retry("busy", after="soon", address_only=True)


class ReportTypeIsInvalid(BasePlugin):
    async def deliver(self, call):
        return DeadAddress("gone", report_type="vanished")


DEFECTIVE = [plugin.__name__ for plugin in BasePlugin.__subclasses__()]


class CloseRaises(BasePlugin):
    async def deliver(self, call):
        return Accepted()

    async def close(self):
        raise_error()


class CloseHangs(CloseRaises):
    async def close(self):
        await asyncio.Future()
