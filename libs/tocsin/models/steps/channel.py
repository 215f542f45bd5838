"""The channel step, which sends one message."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Literal, Self

from pydantic import Field, model_validator

from tocsin.models.base import Channel, Key, Model, format_duration
from tocsin.models.channels import WORKSPACE_CHANNELS
from tocsin.models.steps.base import MAX_STEPS, BaseStep, Window


class Fallback(Model):
    """The channel steps to start if the step's message gets one of the statuses `on`."""

    on: list[Literal["bounced", "failed", "skipped", "suppressed"]] = Field(
        default=["bounced", "failed"], min_length=1, max_length=4
    )
    within: Window = Field(default=timedelta(days=2), description="From the message's first attempt.")
    steps: list[ChannelStep] = Field(min_length=1, max_length=MAX_STEPS)

    def describe(self) -> str:
        return f"{' or '.join(self.on)} within {format_duration(self.within)}"


# ChannelStep does not implement `compute_effect`. The scheduler starts consecutive channel steps together,
# and policy evaluates their `if` conditions.
class ChannelStep(BaseStep):
    type_name = "channel"
    icon = "messages"
    result_fields = ("status", "reason", "read")

    channel: Channel
    template: Key | None = Field(default=None, description="Default: the workflow's key.")
    to: Literal["workspace"] | None = Field(
        default=None, description="Send one message to the run's workspace, instead of to each recipient."
    )
    fallback: Fallback | None = None

    def get_template_key(self, workflow_key: str) -> str:
        return self.template or workflow_key

    def list_blocks(self) -> Iterable[tuple[str, Sequence[BaseStep]]]:
        return [("fallback.steps", self.fallback.steps)] if self.fallback else ()

    def get_max_wait(self) -> timedelta:
        return self.fallback.within if self.fallback else timedelta(0)

    @model_validator(mode="after")
    def _validate_workspace_channel(self) -> Self:
        if self.to and self.channel not in WORKSPACE_CHANNELS:
            raise ValueError(
                f"a workspace has no address for {self.channel}; "
                f"`to: workspace` needs one of the channels {', '.join(WORKSPACE_CHANNELS)}"
            )
        return self

    def get_default_ref(self) -> str:
        return self.channel

    def describe(self) -> str:
        return f"Send by {self.channel}{' to the workspace' if self.to else ''}"
