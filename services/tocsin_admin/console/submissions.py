"""Deduplicates form submissions, so that a reload or a double click does not repeat an action.

An action that succeeds responds with a redirect, which is stored. Any other response below 500, such as an
error or a confirmation page, means that nothing was changed, so the same submission may run again.
"""

import asyncio
from dataclasses import dataclass
from datetime import datetime, timedelta

from fastapi import Response
from pydantic_core import from_json, to_json

from tocsin_runtime.background.cleaner import delete_batch
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.runtime import Runtime

_REPLAY_WINDOW = timedelta(seconds=20)
"""How long a duplicate waits for the first response, and then receives it. A later one would be outdated."""
_POLL_SECONDS = 0.05
_INSERT = """
INSERT INTO form_submissions (fingerprint, submitted_at, expires_at) VALUES ($1, now(), $2)
ON CONFLICT DO NOTHING
"""
_SELECT = """
SELECT encrypted_headers, submitted_at > now() - $2::interval AS is_recent
FROM form_submissions WHERE fingerprint = $1
"""


class DuplicateSubmissionError(Exception):
    def __init__(self, first_response: Response | None) -> None:
        self.first_response = first_response
        """None if the first submission is older than _REPLAY_WINDOW, or its result is unknown."""


@dataclass(frozen=True)
class FormSubmission:
    runtime: Runtime
    fingerprint: bytes

    async def claim(self, expires_at: datetime) -> None:
        """Record this submission until `expires_at`, or raise DuplicateSubmissionError."""
        db = self.runtime.db
        while not await db.execute(_INSERT, self.fingerprint, expires_at):
            row = await db.fetchrow(_SELECT, self.fingerprint, _REPLAY_WINDOW)
            if row and not row["is_recent"]:
                raise DuplicateSubmissionError(None)
            if row and row["encrypted_headers"]:
                raise DuplicateSubmissionError(self._decrypt_redirect(row["encrypted_headers"]))
            await asyncio.sleep(_POLL_SECONDS)

    async def record_response(self, response: Response) -> None:
        if response.status_code != 303 and response.status_code < 500:
            statement = "DELETE FROM form_submissions WHERE fingerprint = $1"
            await self.runtime.db.execute(statement, self.fingerprint)
            return
        # After a server error, the action may have taken effect. No headers means an unknown result.
        headers = response.headers.items() if response.status_code == 303 else []
        await self.runtime.db.execute(
            "UPDATE form_submissions SET encrypted_headers = $2 WHERE fingerprint = $1",
            self.fingerprint,
            self.runtime.vault.encrypt(to_json(headers)),
        )

    def _decrypt_redirect(self, encrypted_headers: bytes) -> Response | None:
        headers = from_json(self.runtime.vault.decrypt(encrypted_headers))
        response = Response(status_code=303)
        response.raw_headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]
        return response if headers else None


async def delete_expired_submissions(tx: Transaction) -> int:
    # A redirect can contain a recipient's id, so it is removed as soon as no duplicate can receive it.
    await tx.execute(
        """UPDATE form_submissions SET encrypted_headers = NULL
           WHERE encrypted_headers IS NOT NULL AND submitted_at < now() - $1::interval""",
        _REPLAY_WINDOW,
    )
    return await delete_batch(tx, "form_submissions", "expires_at < now()")
