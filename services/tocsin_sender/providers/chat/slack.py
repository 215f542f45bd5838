"""Slack, through an incoming webhook if the address is a URL, or else as a bot that posts to a channel id."""

import re

from tocsin.models.base import Json
from tocsin.models.provider_settings import SlackSettings
from tocsin_sender.providers.base import Call, Provider
from tocsin_sender.providers.replies import (
    api_failure,
    bearer,
    classify_endpoint_failure,
    describe,
    drop_empty,
    is_inconclusive,
    parse_retry_after,
    post_json,
    require_message_id,
    text_field,
)
from tocsin_sender.providers.results import (
    Accepted,
    AccountFault,
    DeadAddress,
    Result,
    Retry,
    SenderRejected,
    Unknown,
)

# These codes mean that the address is invalid for every provider, because an incoming webhook's URL alone
# identifies its Slack workspace and channel.
_INVALID_WEBHOOK_CODES = ("channel_not_found", "is_archived", "channel_is_archived", "no_service")
# These codes apply only to this bot, because access to a channel id or name depends on the bot's Slack
# workspace and channel membership.
_MEMBERSHIP_CODES = ("channel_not_found", "not_in_channel")
_PERMISSION_CODES = ("no_permission", "restricted_action", "team_access_not_granted", "ekm_access_denied")
_ACCOUNT_ERROR_CODES = (
    "invalid_auth",
    "not_authed",
    "account_inactive",
    "token_revoked",
    "token_expired",
    "missing_scope",
    "not_allowed_token_type",
    "org_login_required",
)
_THROTTLING_CODES = ("rate_limited", "ratelimited")
_TRANSIENT_CODES = (*_THROTTLING_CODES, "service_unavailable", "request_timeout")
# Slack documents that the operation may have partially succeeded after these errors.
_INCONCLUSIVE_CODES = ("internal_error", "fatal_error")


class SlackProvider(Provider[SlackSettings]):
    settings_model = SlackSettings
    channels = ("slack",)
    concurrency = 16

    def get_endpoint(self, address: str) -> str | None:
        return address if "://" in address else None

    async def deliver(self, call: Call) -> Result:
        message = drop_empty(text=call.delivery.content.text, blocks=call.delivery.content.blocks)
        return await (self._post_to_webhook if self.get_endpoint(call.address) else self._post_as_bot)(
            call, message
        )

    async def _post_to_webhook(self, call: Call, message: Json) -> Result:
        reply = await post_json(self.outbound, call, call.address, message)
        if reply.ok:
            return Accepted()
        code = reply.body.decode().strip() if re.fullmatch(rb"[a-z_]{1,60}\s*", reply.body) else None
        error = describe(reply, code)
        if reply.status == 410 or (code in _INVALID_WEBHOOK_CODES and reply.status < 500):
            return DeadAddress(error)
        return classify_endpoint_failure(reply, error)

    async def _post_as_bot(self, call: Call, message: Json) -> Result:
        if not (token := self.settings.bot_token):
            return SenderRejected("the address is a channel id, which needs the provider's `bot_token`")
        url, body = f"{self.settings.base_url}/api/chat.postMessage", {"channel": call.address, **message}
        reply = await post_json(self.outbound, call, url, body, bearer(token.get_secret_value()))
        # Slack returns most errors with status 200.
        code = text_field(reply, "error")
        if reply.ok and not code:
            return require_message_id(reply, text_field(reply, "ts"))
        error = describe(reply, code)
        if code in _INCONCLUSIVE_CODES or is_inconclusive(reply.status):
            return Unknown(error, parse_retry_after(reply))
        if code in _ACCOUNT_ERROR_CODES:
            return AccountFault(error)
        if code in _TRANSIENT_CODES:
            return Retry(error, parse_retry_after(reply), throttled=code in _THROTTLING_CODES)
        if code in _MEMBERSHIP_CODES:
            return SenderRejected(f"{error}: check the channel id, and invite the bot to the channel")
        if code in _PERMISSION_CODES:
            return SenderRejected(error)
        return api_failure(reply, error)
