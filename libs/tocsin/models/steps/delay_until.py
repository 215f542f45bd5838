"""The delay_until step, which waits for a timestamp taken from the run's data."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Literal

from tocsin.models.base import MAX_DELAY, Expression, Json, Model, Offset, parse_timestamp
from tocsin.models.steps.base import BaseStep, ContinueRun, EndRun, StepContext, StepEffect


class DelayUntil(Model):
    at: Expression
    offset: Offset = timedelta(0)
    if_past: Literal["continue", "stop"] = "continue"


class DelayUntilStep(BaseStep):
    type_name = "delay_until"

    delay_until: DelayUntil

    def list_expressions(self) -> Iterable[tuple[str, str | None]]:
        return [("delay_until.at", self.delay_until.at)]

    def get_max_wait(self) -> timedelta:
        return MAX_DELAY

    def compute_effect(self, context: StepContext) -> StepEffect:
        options = self.delay_until
        try:
            resume_at = parse_timestamp(context.evaluate(options.at)) + options.offset
            if resume_at - context.due_at > MAX_DELAY:
                raise ValueError("the delay exceeds the limit of 366 days")
        except ValueError as error:
            raise ValueError(f"delay_until, `{options.at}`: {error}") from None
        if resume_at < context.due_at and options.if_past == "stop":
            return EndRun("past", "delay_until.at is in the past")
        return ContinueRun(resume_at)

    def describe(self) -> str:
        return "Wait until a time"

    def get_details(self) -> Json:
        return self.delay_until.model_dump(mode="json")
