"""The servers that receive a tenant's calls, and the calls that they should have received."""

import re
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

from tests.support.sinks import HttpSink, SmtpServer

# Every trigger has a unique reference, which its messages contain.
_REFERENCE = re.compile(r"<<([\w-]+)>>")


def format_reference(name):
    return f"<<{name}>>"


class MockProviders:
    def __init__(self, smtp, webhook, sms, fetch, status):
        self.smtp, self.webhook, self.sms, self.fetch, self.status = smtp, webhook, sms, fetch, status
        self.expected_calls = Counter()

    def expect_call(self, channel, *references):
        """Expect one more call on `channel`, with exactly these `references` in its content."""
        self.expected_calls[channel, *sorted(references)] += 1

    def count_calls(self):
        """Count the received calls, including those that got an error, by channel and references."""
        contents = [
            ("email", email.message.get_body(["plain"]).get_content()) for email in self.smtp.received
        ]
        for channel in ("webhook", "sms", "fetch"):
            contents += [(channel, request.body.decode()) for request in getattr(self, channel).received]
        return Counter((channel, *sorted({*_REFERENCE.findall(text)})) for channel, text in contents)


@asynccontextmanager
async def serve_mock_providers():
    async with AsyncExitStack() as stack:
        servers = [SmtpServer(), HttpSink(), HttpSink(), HttpSink(), HttpSink()]
        yield MockProviders(*[await stack.enter_async_context(server) for server in servers])
