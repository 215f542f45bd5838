"""The work that the previous release leaves pending, and what must become of it after the upgrade."""

import re
from collections import Counter
from datetime import UTC, datetime, timedelta

from standardwebhooks import Webhook

from tests.support.sinks import ScriptedResponse, build_smtp_provider
from tests.support.stack import wait_until
from tests.upgrade.mock_providers import format_reference

WAIT_SECONDS = 40
"""The duration of every timer. A cluster has no test clock, so the timers must outlast the shutdown."""
CAMPAIGN_SIZE = 300
_WAIT = f"{WAIT_SECONDS}s"
CHANNELS = ("email", "webhook", "in_app")


class UpgradeScenario:
    def __init__(self, admin, providers):
        self.admin, self.providers = admin, providers
        self.expected_inbox_texts = Counter()
        self.expected_statuses = {}
        """By trigger id: the final status and reason of its only message, if that is not sent."""

    def expect_messages(self, name, *channels):
        for channel in channels:
            if channel == "in_app":
                self.expected_inbox_texts[format_reference(name)] += 1
            else:
                self.providers.expect_call(channel, name)

    async def trigger(self, workflow, name, channels=(), to="ana", **fields):
        """Trigger `workflow` with the reference `name`, and expect one call for each entry of `channels`."""
        self.expect_messages(name, *channels)
        data = {"text": format_reference(name)}
        return await self.api.trigger(workflow, to, data=data, idempotency_key=name, **fields)

    async def trigger_and_wait(self, workflow, name, status, channels=(), to="ana"):
        trigger_id = await self.trigger(workflow, name, channels, to)
        await self.api.wait_for_messages(len({*channels}) or 1, status, trigger_id=trigger_id)
        return trigger_id

    async def create_tenant(self):
        await self.admin.put("/v1/tenants/acme", {})
        key_request = {"tenant": "acme", "scopes": ["trigger", "read", "manage"]}
        self.api = api = self.admin.with_key((await self.admin.post("/v1/keys", key_request))["key"])
        self.revoked_key = await self.admin.post("/v1/keys", key_request)
        await self.admin.delete(f"/v1/keys/{self.revoked_key['id']}")
        for recipient in ("ana", "subscriber", "blocked", "bounced", "sleeper", "opted-out"):
            await api.create_recipient(recipient, webhook=self.providers.webhook.url)

        retry = {"retry": {"first_delay": _WAIT}}
        pager = {"url": self.providers.sms.url, "api_key": "pager-key"}
        await api.put("/v1/providers/mail", build_smtp_provider(self.providers.smtp, **retry))
        await api.put("/v1/providers/hooks", {"channel": "webhook", "type": "webhook", **retry})
        await api.put("/v1/providers/pager", {"channel": "sms", "type": "pager", "settings": pager, **retry})
        status_webhook = {"url": self.providers.status.url, "events": ["sent"], "workflows": ["delayed"]}
        await api.put("/v1/status-webhooks/crm", status_webhook)

        self.providers.fetch.default_response = ScriptedResponse(200, {"plan": "pro"})
        fetch = {"fetch": {"url": self.providers.fetch.url, "as": "account"}}
        for channel in ("email", "webhook", "sms", "in_app"):
            await api.create_workflow(channel, channel)
        await api.create_workflow("immediate", *CHANNELS, events=[{"type": "note", "to": "'ana'"}])
        await api.create_workflow("delayed", {"delay": _WAIT}, fetch, *CHANNELS)
        await api.create_workflow("ladder", "webhook", {"delay": "1s"}, "email")
        await api.create_workflow("reminder", {"delay": "30d"}, "email")
        await api.create_workflow("throttled", {"throttle": {"window": "30d"}}, "email")
        await api.create_workflow("digested", "email", digest="daily")
        await api.create_workflow("batched", {"batch": {"window": _WAIT}}, "email")
        await api.create_workflow("paused", "email")
        await api.create_workflow("broken", "email")
        await self._save_email_template("batched", "{% for item in items %}{{ item.data.text }} {% endfor %}")
        await self._save_email_template("broken", "{{ data.text }} {{ data.text | number }}")
        await self._save_email_template("email", "{{ data.text }} {{ preferences_url }}")
        await self._save_email_template("campaign", format_reference("campaign-{{ recipient.id }}"))
        await api.put("/v1/workflows/campaign", {"steps": [{"channel": "email"}]})

    async def _save_email_template(self, key, text):
        await self.api.put(f"/v1/templates/{key}", {"channels": {"email": {"subject": key, "text": text}}})

    async def create_credentials_and_restrictions(self):
        api, smtp = self.api, self.providers.smtp
        token = await api.post("/v1/tokens", {"recipient": "ana"})
        self.recipient_api = api.with_key(token["token"])
        self.secrets = {
            "webhook": (await api.get("/v1/endpoints/ana"))["secret"],
            "status": (await api.get("/v1/endpoints/tocsin.status-webhook.crm"))["secret"],
            "fetch": (await api.get("/v1/fetch-secret"))["secret"],
        }
        await self.trigger_and_wait("email", "with-links", "sent", ["email"], "subscriber")
        [email] = smtp.received
        self.unsubscribe_url = re.search(r"<(http[^>]+)>", email.message["List-Unsubscribe"])[1]
        self.preferences_url = email.message.get_body(["plain"]).get_content().split()[-1]

        await api.post("/v1/suppressions", {"channel": "email", "address": "Blocked@example.test"})
        smtp.queue_responses("RCPT", "550 5.1.1 No such user")
        await self.trigger_and_wait("email", "hard-bounce", None, to="bounced")
        await api.patch("/v1/recipients/opted-out/preferences", {"channels": {"email": False}})
        await self.trigger_and_wait("throttled", "within-limit", "sent", ["email"])

    async def create_pending_work(self):
        """Create work that waits for an action."""
        api = self.api
        for name in ("inbox-read", "inbox-unread"):
            await self.trigger_and_wait("in_app", name, "sent", ["in_app"])
        await api.post(f"/v1/inbox/ana/{(await api.get('/v1/inbox/ana'))['items'][-1]['id']}/read")

        self.providers.smtp.queue_responses("DATA", "554 5.6.0 Rejected")
        self.failed_trigger_ids = [
            await self.trigger_and_wait("email", "rejected", "failed", ["email", "email"]),
            await self.trigger_and_wait("broken", "render-error", "failed", ["email"]),
        ]

        await api.put("/v1/pauses/review", {"workflow": "paused"})
        await self.trigger_and_wait("paused", "paused", "held", ["email"])
        start, end = (f"{datetime.now(UTC) + timedelta(hours=hours):%H:%M}" for hours in (-1, 5))
        await api.patch("/v1/recipients/sleeper/preferences", {"quiet_hours": {"start": start, "end": end}})
        await self.trigger_and_wait("email", "quiet-hours", "held", ["email"], "sleeper")
        trigger_id = await self.trigger("reminder", "cancelled", cancellation_key="visit")
        self.expected_statuses[trigger_id] = ("cancelled", "cancelled")

    async def start_timers(self):
        """Create work that waits for a time, and start a campaign."""
        api, providers = self.api, self.providers
        members = [f"member{index}" for index in range(CAMPAIGN_SIZE)]
        profiles = [{"id": id, "email": f"{id}@example.test", "marketing": {"email": True}} for id in members]
        await api.post("/v1/recipients", {"recipients": profiles})
        await api.post("/v1/audiences/members/members", {"recipients": members})
        await api.put("/v1/campaigns/sale", {"workflow": "campaign", "audience": "members", "rate": "10/s"})

        providers.smtp.queue_responses("DATA", "451 4.3.0 Try later")
        providers.webhook.queue_responses(503)
        providers.sms.queue_responses(503)
        for channel in ("email", "webhook", "sms"):
            await self.trigger_and_wait(channel, f"retried-{channel}", "retrying", [channel, channel])

        due_at = datetime.now(UTC) + timedelta(seconds=WAIT_SECONDS)
        await api.patch("/v1/settings", {"digest_time": f"{due_at + timedelta(minutes=1):%H:%M}"})
        await self.trigger("delayed", "delayed", [*CHANNELS, "fetch"])
        await self.trigger("immediate", "scheduled", CHANNELS, send_at=due_at.isoformat())
        for name in ("batch-1", "batch-2"):
            await self.trigger("batched", name)
        providers.expect_call("email", "batch-1", "batch-2")
        for name in ("digest-1", "digest-2"):
            await self.trigger_and_wait("digested", name, "held")
        providers.expect_call("email", "digest-1", "digest-2")

        await api.post("/v1/campaigns/sale/start")
        for id in members:
            providers.expect_call("email", f"campaign-{id}")
        await wait_until(lambda: any("member" in email.to[0] for email in providers.smtp.received))

    def assert_work_is_pending(self, *other_names):
        """Fail if the previous release finished work that was meant for the current version."""
        missing_calls = self.providers.expected_calls - self.providers.count_calls()
        names = {name for _, *references in missing_calls for name in references}
        retries = {"retried-email", "retried-webhook", "retried-sms"}
        assert {"delayed", "scheduled", "batch-1", "digest-1", *retries, *other_names} <= names
        assert any(name.startswith("campaign") for name in names)

    async def verify_credentials_and_restrictions(self):
        api, http = self.api, self.api.stack.http
        await api.with_key(self.revoked_key["key"]).get("/v1/settings", status=401)
        assert (await self.recipient_api.get("/v1/recipients/ana/preferences"))["data"] == {}
        await self.recipient_api.get("/v1/inbox/subscriber", status=403)

        repeated_trigger = {"workflow": "delayed", "to": ["ana"], "idempotency_key": "delayed"}
        repeated_trigger["data"] = {"text": format_reference("delayed")}
        assert (await api.post("/v1/trigger", repeated_trigger))["duplicate"]

        assert (await http.get(self.preferences_url, follow_redirects=True)).status_code == 200
        assert (await http.post(self.unsubscribe_url, data={"List-Unsubscribe": "One-Click"})).is_success
        for recipient, result in {
            "subscriber": ("skipped", "preference"),
            "opted-out": ("skipped", "preference"),
            "blocked": ("suppressed", "manual"),
            "bounced": ("suppressed", "bounce"),
        }.items():
            self.expected_statuses[await self.trigger("email", f"to-{recipient}", to=recipient)] = result
        self.expected_statuses[await self.trigger("throttled", "over-limit")] = ("skipped", "throttled")

    async def release_pending_work(self):
        api = self.api
        await self._save_email_template("broken", "{{ data.text }}")
        for trigger_id in self.failed_trigger_ids:
            [failure] = (await api.get("/v1/failures", trigger_id=trigger_id))["items"]
            await api.post(f"/v1/failures/{failure['id']}/retry")
        await api.post("/v1/pauses/review/resume")
        await api.patch("/v1/recipients/sleeper/preferences", {"quiet_hours": None})
        await api.post("/v1/cancel", {"workflow": "reminder", "cancellation_key": "visit"})
        await self.trigger("immediate", "after-upgrade", CHANNELS)

    async def _list_unfinished_work(self):
        unfinished = [*(self.providers.expected_calls - self.providers.count_calls())]
        if not unfinished:
            unfinished += (await self.api.get("/v1/runs?status=running&limit=1000"))["items"]
            for status in ("held", "queued", "retrying"):
                unfinished += (await self.api.get(f"/v1/messages?status={status}"))["items"]
        return unfinished

    async def wait_until_finished(self):
        async def is_finished():
            return not await self._list_unfinished_work()

        try:
            await wait_until(is_finished, WAIT_SECONDS + 80, interval=0.5)
        except AssertionError:
            failures = (await self.api.get("/v1/failures"))["items"]
            raise AssertionError((await self._list_unfinished_work(), failures)) from None

    async def verify_history(self):
        api = self.api
        for trigger_id, result in self.expected_statuses.items():
            [message] = await api.wait_for_messages(1, trigger_id=trigger_id)
            assert (message["status"], message["reason"]) == result
        await api.wait_for_messages(2, "digested")
        await api.wait_for_messages(CAMPAIGN_SIZE, "sent", workflow="campaign")
        assert (await api.get("/v1/campaigns/sale"))["status"] == "dispatched"
        # Only the hard bounce remains in the failure queue. The admin key lists the records of all tenants.
        assert [item["recipient"] for item in (await api.get("/v1/failures"))["items"]] == ["bounced"]
        assert (await self.admin.get("/v1/failures"))["items"] == []

        messages = (await api.get("/v1/messages", limit=1000))["items"]
        assert (await api.get("/v1/stats"))["counts"] == Counter(message["status"] for message in messages)

        inbox = await self.recipient_api.get("/v1/inbox/ana", limit=100)
        assert Counter(item["text"] for item in inbox["items"]) == self.expected_inbox_texts
        assert inbox["unread"] == self.expected_inbox_texts.total() - 1
        await self.providers.status.wait_for_requests(len(CHANNELS))

    def verify_calls(self):
        assert self.providers.count_calls() == self.providers.expected_calls
        for name, secret in self.secrets.items():
            for request in getattr(self.providers, name).received:
                Webhook(secret).verify(request.body, dict(request.headers))
        assert {request.headers["Authorization"] for request in self.providers.sms.received} == {
            "Bearer pager-key"
        }
