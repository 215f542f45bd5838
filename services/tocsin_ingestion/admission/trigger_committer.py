"""The group committer for triggers, sends and cancels."""

from collections.abc import Sequence

from tocsin.models.triggers import Cancel, Send, Trigger
from tocsin_ingestion.admission.group_commit import GroupCommitter, QueuedSubmission
from tocsin_ingestion.triggers import idempotency
from tocsin_ingestion.triggers.accept import CommandResult, accept_commands, build_duplicate_result
from tocsin_ingestion.triggers.commands import CancelCommand, IdempotencyKey, TriggerCommand
from tocsin_ingestion.triggers.workflow_lookup import WorkflowLookup
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.http.auth import Caller
from tocsin_runtime.http.problems import HttpProblemError

TriggerRequest = Trigger | Send | Cancel


class TriggerCommitter(GroupCommitter[TriggerRequest, CommandResult]):
    async def submit(self, caller: Caller, requests: Sequence[TriggerRequest]) -> list[CommandResult]:
        weight = token_count = 0
        for request in requests:
            weight += len(request.to) if request.to else 1
            token_count += (
                type(request) is not Cancel
            )  # Cancelling consumes no token, so it works above the rate limit.
        return await self.enqueue(caller, requests, weight, token_count)

    async def process_submissions(
        self, tx: Transaction, submissions: list[QueuedSubmission[TriggerRequest, CommandResult]]
    ) -> list[CommandResult]:
        lookup = WorkflowLookup(tx)
        commands: list[TriggerCommand | CancelCommand] = []
        rejected: dict[int, tuple[HttpProblemError, IdempotencyKey | None]] = {}
        for submission in submissions:
            tenant = submission.caller.tenant
            context = await lookup.build_request_context(tenant, submission.caller.traceparent)
            for request in submission.items:
                key = IdempotencyKey.from_request(tenant, request)
                try:
                    command = await lookup.build_command(request, context)
                except HttpProblemError as rejection:
                    rejected[len(commands) + len(rejected)] = rejection, key
                else:
                    command.idempotency_key = key
                    commands.append(command)
        results = await accept_commands(tx, commands)
        # A retry of an accepted request is a duplicate, even if its workflow was since changed or deleted.
        records = await idempotency.find_records(tx, [key.key_hash for _, key in rejected.values() if key])
        for index, (problem, key) in rejected.items():
            results.insert(
                index,
                build_duplicate_result(key, records[key.key_hash])
                if key and key.key_hash in records
                else problem,
            )
        return results
