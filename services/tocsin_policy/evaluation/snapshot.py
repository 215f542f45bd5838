"""Reading the inputs of the rules for `tocsin simulate`, which evaluates the rules in its own process."""

from tocsin.models.simulation import (
    CappedMessage,
    DeviceAddress,
    MatchingSuppression,
    MutedSubject,
    PolicyData,
    PolicyDataQuery,
    RecipientPolicyData,
    WorkspacePolicyData,
)
from tocsin_policy.evaluation.loader import ContextData
from tocsin_policy.restrictions.suppression_matches import fetch_entries
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.flow.batching import iterate_cooperatively

_SELECT_MUTES = """
SELECT stored.* FROM unnest($2::text[]) AS recipient_id, LATERAL (
    SELECT recipient, subject, workspace FROM mutes WHERE (tenant, recipient) = ($1, recipient_id) OFFSET 0
) AS stored
"""
_SELECT_CAP_USAGE = """
SELECT stored.* FROM unnest($2::text[]) AS recipient_id, LATERAL (
    SELECT recipient, id, category, channel, at FROM cap_usages
    WHERE (tenant, recipient) = ($1, recipient_id) OFFSET 0) AS stored
"""


async def fetch_policy_data(tx: Transaction, tenant: str, query: PolicyDataQuery) -> PolicyData:
    data = await ContextData.load(
        tx,
        {(tenant, recipient) for recipient in ("", *query.recipients)},
        {(tenant, workspace) for workspace in query.workspaces},
        include_devices=True,
    )
    recipients = {
        id: RecipientPolicyData(
            id=id,
            profile=stored.profile,
            preferences=stored.documents or {},
            devices=[
                DeviceAddress.model_validate(
                    dict(zip(("channel", "address", "provider"), device, strict=True))
                )
                for device in stored.devices or ()
            ],
        )
        async for (_, id), stored in iterate_cooperatively(data.recipients.items())
    }
    async for recipient, subject, workspace in iterate_cooperatively(
        await tx.fetch(_SELECT_MUTES, tenant, [*recipients])
    ):
        recipients[recipient].mutes.append(MutedSubject(subject=subject, workspace=workspace or None))
    async for recipient, id, category, channel, approved_at in iterate_cooperatively(
        await tx.fetch(_SELECT_CAP_USAGE, tenant, [*recipients])
    ):
        recipients[recipient].capped_messages.append(
            CappedMessage(id=id, category=category, channel=channel, approved_at=approved_at)
        )
    entries = await fetch_entries(tx, {(tenant, item.channel, item.address) for item in query.addresses})
    return PolicyData(
        now=tx.now,
        is_development=tx.runtime.settings.development,
        preferences=data.tenants[tenant].preferences,
        has_suppressions=data.tenants[tenant].has_suppressions,
        recipients=[*recipients.values()],
        workspaces=[
            WorkspacePolicyData(
                id=id,
                definition=data.workspaces[tenant, id].body,
                preferences=data.workspaces[tenant, id].preferences,
            )
            for id in query.workspaces
        ],
        suppressions=[
            MatchingSuppression.model_validate(
                {"channel": channel, "address": address}
                | {name: value for name, value in entry._asdict().items() if value}
            )
            for (_, channel, address), matches in entries.items()
            for entry in matches
        ],
    )
