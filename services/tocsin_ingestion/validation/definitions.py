"""Validation of workflows, sources and campaigns when they are saved. Errors are keyed by field path."""

from collections.abc import Iterator
from datetime import UTC, datetime

from cronsim import CronSim, CronSimError
from pydantic import BaseModel
lazy from holidays import list_supported_countries

from tocsin.models.audiences import Campaign
from tocsin.models.base import FieldErrors, format_suggestion
from tocsin.models.recipients import Recipient
from tocsin.models.sources import AudienceMembership, Source
from tocsin.models.steps.tree import StepNode
from tocsin.models.workflows import (
    BaseStep,
    BranchStep,
    ChannelStep,
    WaitForStep,
    Workflow,
)
from tocsin_ingestion.events.mapping import MAPPING_VARIABLES
from tocsin_ingestion.validation.connections import check_connections
from tocsin_ingestion.validation.trigger_data import build_schema_validator, validate_data
from tocsin_runtime.definitions.expressions import ExpressionError, list_variables, validate_expression

_ErrorIterator = Iterator[tuple[str, str]]

_EVENT_VARIABLES = {"data", "event"}
_RUN_VARIABLES = {"data", "actor", "recipient", "workspace", "steps", "items", "count"}


def _group_errors(entries: _ErrorIterator) -> FieldErrors:
    errors: FieldErrors = {}
    for path, message in entries:
        errors.setdefault(path, []).append(message)
    return errors


def _check_expression(path: str, expression: object, variables: set[str]) -> _ErrorIterator:
    if isinstance(expression, str):
        try:
            validate_expression(expression, variables)
        except ExpressionError as error:
            yield path, str(error)


def _check_rule(
    path: str, rule: BaseModel, variables: set[str], literal_fields: tuple[str, ...] = ("type", "reason")
) -> _ErrorIterator:
    for name, value in rule.model_dump(exclude=set(literal_fields)).items():
        yield from _check_expression(f"{path}.{name}", value, variables)


def _check_step(path: str, step: BaseStep, earlier_steps: dict[str, BaseStep]) -> _ErrorIterator:
    if errors := [(f"{path}.{name}", message) for name, message in step.list_errors()]:
        yield from errors
        return
    for name, expression in [("if", step.if_), *step.list_expressions()]:
        if not expression:
            continue
        if errors := list(_check_expression(f"{path}.{name}", expression, _RUN_VARIABLES)):
            yield from errors
            continue
        for variable in sorted(list_variables(expression)):
            match variable.split("."):
                case ["steps", ref, *_] if ref not in earlier_steps:
                    yield (
                        f"{path}.{name}",
                        f"no earlier channel step or wait_for step has the ref {ref!r}"
                        f"{format_suggestion(ref, earlier_steps)}",
                    )
                case ["steps", ref, field, *_] if field not in earlier_steps[ref].result_fields:
                    *first_fields, last_field = earlier_steps[ref].result_fields
                    yield (
                        f"{path}.{name}",
                        f"this step has {', '.join(first_fields)} and {last_field}, but no {field!r}",
                    )
                case ["recipient" | "workspace" as root, field, *_] if field != "id" and not isinstance(
                    step, ChannelStep | BranchStep
                ):
                    yield (
                        f"{path}.{name}",
                        f"only a channel step or a branch can read fields of the {root} other than id",
                    )


def _find_readable_steps(nodes: list[StepNode], refs: list[str], index: int) -> dict[str, BaseStep]:
    """Return by ref the earlier steps whose result step `index` can read.

    It cannot read another case of its branch, or a fallback that it does not descend from.
    """
    ancestors, parent = set(), nodes[index].fallback_for
    while parent is not None:
        ancestors.add(parent)
        parent = nodes[parent].fallback_for
    return {
        refs[earlier_index]: node.step
        for earlier_index, node in enumerate(nodes[:index])
        if node.step.result_fields
        and not node.is_excluded_by(nodes[index].cases)
        and (node.fallback_for is None or earlier_index in ancestors)
    }


def _check_workflow(workflow: Workflow) -> _ErrorIterator:
    nodes, refs = workflow.list_nodes(), workflow.get_step_refs()
    for index, (step, path, *_) in enumerate(nodes):
        yield from _check_step(path, step, _find_readable_steps(nodes, refs, index))
        if isinstance(step, WaitForStep):
            yield from _check_expression(
                f"{path}.wait_for.event_key", step.wait_for.event_key, _EVENT_VARIABLES
            )
    for index, rule in enumerate(workflow.events):
        yield from _check_rule(f"events.{index}", rule, _EVENT_VARIABLES)
    for index, cancel in enumerate(workflow.cancel_events):
        yield from _check_rule(f"cancel_events.{index}", cancel, _EVENT_VARIABLES)
    yield from _check_expression("expires_at", workflow.expires_at, {"data", "actor"})
    if workflow.data_schema is not None:
        try:
            build_schema_validator(workflow.data_schema)
        except ValueError as error:
            yield "data_schema", str(error)
    country = workflow.send_window.country if workflow.send_window else None
    if country and country.upper() not in list_supported_countries():
        yield "send_window.country", "not a country with a known calendar; write its ISO code, such as DE"


def _check_source(source: Source) -> _ErrorIterator:
    if source.event:
        yield from _check_rule("event", source.event, MAPPING_VARIABLES, literal_fields=())
        if source.envelope == "debezium":
            yield "event", "remove it: with `envelope: debezium`, the change determines the event"
    yield from check_connections(source)
    for index, rule in enumerate(source.recipients):
        yield from _check_rule(f"recipients.{index}", rule, _EVENT_VARIABLES)
        for name, membership in rule:
            if isinstance(membership, AudienceMembership):
                yield from _check_rule(f"recipients.{index}.{name}", membership, _EVENT_VARIABLES)
        for name, value in (rule.upsert or {}).items():
            path = f"recipients.{index}.upsert.{name}"
            if name not in Recipient.model_fields:
                yield path, f"not a field of a recipient{format_suggestion(name, Recipient.model_fields)}"
            for expression in value.values() if isinstance(value, dict) else [value]:
                yield from _check_expression(path, expression, _EVENT_VARIABLES)


def _check_campaign(campaign: Campaign) -> _ErrorIterator:
    yield from ((path, messages[0]) for path, messages in validate_data(campaign.data)[1].items())
    if not campaign.cron:
        return
    if campaign.local_time and len(campaign.local_time) > len("09:00"):
        yield "local_time", "with cron, set a time of day and no date"
    try:
        if len(campaign.cron.split()) != 5:
            raise CronSimError("it needs five fields")
        next(CronSim(campaign.cron, datetime(2000, 1, 1, tzinfo=UTC)))
    except (CronSimError, StopIteration) as error:
        yield "cron", f"not a schedule such as `0 9 * * mon`: {str(error) or 'it never fires'}"


def validate_workflow(workflow: Workflow) -> FieldErrors:
    size_errors = validate_data(workflow.model_dump(mode="json", exclude={"kind", "key"}), "body")[1]
    return size_errors or _group_errors(_check_workflow(workflow))


def validate_source(source: Source) -> FieldErrors:
    return _group_errors(_check_source(source))


def validate_campaign(campaign: Campaign) -> FieldErrors:
    return _group_errors(_check_campaign(campaign))
