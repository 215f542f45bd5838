"""The contract of the step types in the registry."""

from datetime import UTC, datetime

import pytest

from tocsin.models.steps.base import ContinueRun, StepContext, UseStorage
from tocsin.models.steps.registry import STEP_TYPES
from tocsin.models.workflows import Workflow
from tocsin_ingestion.validation.definitions import validate_workflow
from tocsin_scheduler.runs.executor import STORAGE_HANDLERS

NOW = datetime(2026, 10, 28, tzinfo=UTC)
EXAMPLES = {
    "delay": ("10m", "Wait 10m"),
    "delay_until": ({"at": "data.at"}, "Wait until a time"),
    "batch": ({"window": "5m"}, "Batch for 5m"),
    "throttle": ({"window": "1h", "limit": 2}, "At most 2 in 1h"),
    "fetch": ({"url": "https://example.test/{{ data.id }}", "as": "deal"}, "Fetch deal"),
}


def build_workflow(step):
    return Workflow.model_validate({"steps": [step, {"channel": "email"}]})


@pytest.mark.parametrize("type_name", STEP_TYPES)
def test_type_name_is_required_field(type_name):
    assert STEP_TYPES[type_name].model_fields[type_name].is_required()


@pytest.mark.parametrize("type_name", EXAMPLES)
def test_step_has_summary_and_storage_handler_if_needed(type_name):
    options, expected_summary = EXAMPLES[type_name]
    step = build_workflow({type_name: options}).steps[0]
    assert step.describe() == expected_summary
    effect = step.evaluate(StepContext(NOW, NOW, lambda _: NOW.isoformat()))
    assert isinstance(effect, UseStorage) == (type(step) in STORAGE_HANDLERS)


@pytest.mark.parametrize("type_name", EXAMPLES)
def test_step_with_false_condition_continues_immediately(type_name):
    step = build_workflow({type_name: EXAMPLES[type_name][0], "if": "data.enabled"}).steps[0]
    assert step.evaluate(StepContext(NOW, None, lambda _: False)) == ContinueRun()


@pytest.mark.parametrize(
    ("step", "path", "cause"),
    [
        ({"delay_until": {"at": "dtaa.at"}}, "delay_until.at", "'dtaa'"),
        ({"batch": {"window": "5m", "key": "dtaa.id"}}, "batch.key", "'dtaa'"),
        ({"throttle": {"window": "5m", "key": "dtaa.id"}}, "throttle.key", "'dtaa'"),
        ({"fetch": {"url": "https://example.test/{{ dtaa.id }}", "as": "deal"}}, "fetch.url", "'dtaa'"),
        ({"fetch": {"url": "https://{{ data.host }}/", "as": "deal"}}, "fetch.url", "host must be literal"),
    ],
)
def test_invalid_step_field_is_reported_with_its_path(step, path, cause):
    [message] = validate_workflow(build_workflow(step))[f"steps.0.{path}"]
    assert cause in message
