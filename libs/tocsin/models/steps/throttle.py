"""The throttle step, which admits at most `limit` of a recipient's runs in any sliding window."""

from collections.abc import Iterable

from pydantic import Field

from tocsin.models.base import Expression, Json, Model, format_duration
from tocsin.models.steps.base import BaseStep, StepContext, StepEffect, UseStorage, Window


class Throttle(Model):
    window: Window
    limit: int = Field(default=1, ge=1, le=10_000)
    key: Expression | None = None


class ThrottleStep(BaseStep):
    type_name = "throttle"
    icon = "throttle"

    throttle: Throttle

    def list_expressions(self) -> Iterable[tuple[str, str | None]]:
        return [("throttle.key", self.throttle.key)]

    def compute_effect(self, context: StepContext) -> StepEffect:
        return UseStorage()

    def describe(self) -> str:
        return f"At most {self.throttle.limit} in {format_duration(self.throttle.window)}"

    def get_details(self) -> Json:
        return self.throttle.model_dump(include={"key"}, exclude_none=True)
