"""The key that groups runs in a batch or a throttle step."""

import json

from tocsin_runtime.security.encryption import Vault
from tocsin_scheduler.runs.state_machine import RunExecution


def format_group_key(execution: RunExecution, expression: str | None, *extra_parts: object) -> str | None:
    """Serialize the identity of the current step, the recipient, `extra_parts` and the value of `expression`.

    If `expression` raises an error, fail the run and return None.
    """
    with execution.fail_on_error():
        run, value = execution.run, execution.evaluate_expression(expression) if expression else None
        value = str(value) if type(value) is int else value  # Producers may send the same id as 7 or as "7".
        parts = [run.tenant, run.workflow, execution.ref, run.recipient, run.workspace, *extra_parts, value]
        return json.dumps(parts, sort_keys=True, default=str)  # `items` contain datetimes.
    return None


def compute_group_key(
    vault: Vault, execution: RunExecution, expression: str | None, *extra_parts: object
) -> bytes | None:
    """Return the keyed hash of `format_group_key`, which can contain addresses and data."""
    text = format_group_key(execution, expression, *extra_parts)
    return vault.hash(text) if text else None
