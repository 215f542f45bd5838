"""The batch step, which merges a recipient's runs that reach it within a window."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Self

from pydantic import Field, model_validator

from tocsin.models.base import Expression, Json, Model, format_duration
from tocsin.models.steps.base import BaseStep, StepContext, StepEffect, UseStorage, Window


class Batch(Model):
    window: Window
    key: Expression | None = None
    max_window: Window | None = Field(
        default=None, description="Each item restarts `window`, up to this total duration."
    )
    max_items: int | None = Field(default=None, ge=1, le=1_000_000)

    @model_validator(mode="after")
    def _validate_max_window(self) -> Self:
        if self.max_window and self.max_window < self.window:
            raise ValueError("max_window must be at least as long as window")
        return self


class BatchStep(BaseStep):
    type_name = "batch"
    icon = "batch"

    batch: Batch

    def list_expressions(self) -> Iterable[tuple[str, str | None]]:
        return [("batch.key", self.batch.key)]

    def get_max_wait(self) -> timedelta:
        return self.batch.max_window or self.batch.window

    def compute_effect(self, context: StepContext) -> StepEffect:
        return UseStorage()

    def describe(self) -> str:
        return f"Batch for {format_duration(self.batch.window)}"

    def get_details(self) -> Json:
        return self.batch.model_dump(mode="json", exclude={"window"}, exclude_none=True)
