"""The delay step, which waits for a duration after the first attempts of the run's earlier messages."""

from datetime import timedelta

from tocsin.models.base import Delay, format_duration
from tocsin.models.steps.base import BaseStep, ContinueRun, StepContext, StepEffect, WaitForAttempts


class DelayStep(BaseStep):
    type_name = "delay"

    delay: Delay

    def get_max_wait(self) -> timedelta:
        return self.delay

    def compute_effect(self, context: StepContext) -> StepEffect:
        if context.last_attempt_at is None:
            return WaitForAttempts()
        return ContinueRun(context.last_attempt_at + self.delay)

    def describe(self) -> str:
        return f"Wait {format_duration(self.delay)}"
