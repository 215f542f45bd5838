"""Telegram's Bot API. The text is HTML, and the request URL contains the bot token."""

from tocsin.models.provider_settings import TelegramSettings
from tocsin_runtime.outbound import OutboundResponse
from tocsin_sender.providers.base import Call, Provider
from tocsin_sender.providers.replies import (
    api_failure,
    describe,
    get_json_field,
    is_inconclusive,
    parse_delay_seconds,
    parse_retry_after,
    post_json,
    require_message_id,
    text_field,
)
from tocsin_sender.providers.results import DeadAddress, Rejected, Result, Retry, SenderRejected, Unknown

_DELETED_CHAT = ("deactivated", "was deleted")
# The user has blocked or removed the bot. The message must not fail over, because another bot would bypass
# the block. The address is not suppressed, because Telegram enforces the block until the user removes it.
_BOT_BLOCKED = ("blocked", "kicked")
# These errors can be specific to this bot: Telegram also returns them if the user has not started the bot, or
# if the bot may not post in the chat.
_NO_ACCESS = ("chat not found", "PEER_ID_INVALID", "rights", "CHAT_WRITE_FORBIDDEN", "CHAT_RESTRICTED")


class TelegramProvider(Provider[TelegramSettings]):
    settings_model = TelegramSettings
    channels = ("telegram",)
    concurrency = 16

    async def deliver(self, call: Call) -> Result:
        reply = await self._post_message(call, call.address)
        # A group gets a new chat id when it is upgraded to a supergroup.
        if new_chat_id := text_field(reply, "parameters", "migrate_to_chat_id"):
            call.check_approval()
            reply = await self._post_message(call, new_chat_id)
        if reply.ok and get_json_field(reply, "ok") is not False:
            return require_message_id(reply, text_field(reply, "result", "message_id"))

        description = text_field(reply, "description") or ""
        error = describe(reply, description)
        code = get_json_field(reply, "error_code")
        if isinstance(code, int) and is_inconclusive(code):
            return Unknown(error, parse_retry_after(reply))
        if reply.status in (400, 403) and description:
            if any(phrase in description for phrase in _DELETED_CHAT):
                return DeadAddress(error)
            if any(phrase in description for phrase in _BOT_BLOCKED):
                return Rejected(error)
            if reply.status == 403 or any(phrase in description for phrase in _NO_ACCESS):
                return SenderRejected(error)
        if reply.status == 429:
            delay = parse_delay_seconds(
                get_json_field(reply, "parameters", "retry_after")
            ) or parse_retry_after(reply)
            return Retry(error, delay, throttled=True)
        return api_failure(reply, error)

    async def _post_message(self, call: Call, chat_id: str) -> OutboundResponse:
        url = f"{self.settings.base_url}/bot{self.settings.bot_token.get_secret_value()}/sendMessage"
        body = {"chat_id": chat_id, "text": call.delivery.content.text, "parse_mode": "HTML"}
        return await post_json(self.outbound, call, url, body)
