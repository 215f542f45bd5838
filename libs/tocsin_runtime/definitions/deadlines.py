"""Deadlines that a workflow computes from a run's data."""

from datetime import datetime

from tocsin.models.base import Json, parse_timestamp
from tocsin.models.workflows import Workflow
from tocsin_runtime.definitions.expressions import evaluate_expression


def compute_expiry(workflow: Workflow, start: datetime, context: Json) -> datetime | None:
    """Return when a run that begins at `start` expires, or None if it does not.

    Raise ValueError if the `expires_at` expression fails in `context` or does not produce a timestamp.
    """
    if not workflow.expires_at:
        return start + workflow.expires_after if workflow.expires_after else None
    try:
        value = evaluate_expression(workflow.expires_at, context)
        return None if value is None else parse_timestamp(value)
    except ValueError as error:
        raise ValueError(f"the workflow's expires_at, `{workflow.expires_at}`: {error}") from None
