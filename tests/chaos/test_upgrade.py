"""Upgrading the database of a released version."""

import json

import pytest
from alembic import command

from tests.chaos import sample
from tests.chaos.sample_features import resume_feature_work, verify_feature_work
from tests.support.stack import create_database, run_stack
from tocsin_cli.server.runner import load_services
from tocsin_events.base import Event
from tocsin_runtime.migrations import alembic, list_histories


@pytest.fixture(
    scope="module", params=[*sorted(path.stem for path in sample.SAMPLES_DIRECTORY.glob("*.json")), "current"]
)
async def snapshot(request, postgres):
    """Each saved sample, and the one that the next release would save."""
    if request.param == "current":
        return await sample.build_sample(postgres)
    return json.loads((sample.SAMPLES_DIRECTORY / f"{request.param}.json").read_text())


async def test_pending_work_in_old_database_is_sent_once_after_migration(postgres, snapshot):
    url = await create_database(postgres)
    await sample.restore_sample(url, snapshot["tables"])

    async with run_stack(postgres, database_url=url) as stack:
        api = stack.admin.with_key(snapshot["key"])
        stack.set_clock(sample.SAVED_AT)
        repeated_trigger = {
            "workflow": "later",
            "to": ["ana"],
            "data": {"text": "later 0"},
            "idempotency_key": "later 0",
        }
        assert (await api.post("/v1/trigger", repeated_trigger))["duplicate"]
        assert (await api.get("/v1/endpoints/ana"))["secret"] == snapshot["endpoint"]
        # The sample of 0.1.0 has neither `features` nor `records`.
        features = snapshot.get("features")
        if features:
            await resume_feature_work(stack.admin.with_key(features["key"]), features)

        stack.advance_clock("1d")

        await api.wait_for_messages(2, "digested")
        await api.wait_for_messages(4, "sent")
        [retried] = await api.wait_for_messages(1, workflow="receipt")
        emails = sorted(
            (item["content"] for item in await api.list_sandbox_items()), key=lambda email: email["subject"]
        )
        if features:
            await verify_feature_work(stack.admin.with_key(features["key"]))

    for topic, value in snapshot.get("records", []):
        event = Event.get_class_for_topic(topic).from_json(json.dumps(value).encode())
        assert json.loads(event.to_json()) == value
    assert [attempt["outcome"] for attempt in retried["attempts"]] == ["retry", "accepted"]
    assert [email["subject"].split()[0] for email in emails] == ["Your", "bunched", "later", "receipt"]
    assert "news 0" in emails[0]["text"]
    assert "news 1" in emails[0]["text"]


@pytest.mark.parametrize("service", load_services(), ids=lambda service: service.name)
async def test_the_migrations_produce_the_declared_tables(stack, service):
    for history in list_histories(service):
        # Raises with the differences if the migrated schema does not match the declared tables.
        await alembic.run_alembic(stack.settings.database_url, service.name, history, command.check)
