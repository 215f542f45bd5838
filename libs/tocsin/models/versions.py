"""The version history of workflows, templates and layouts, and the differences between definitions."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tocsin.models.base import Model, Timestamp

MAX_VERSION = 2**31 - 1


class DefinitionVersion(Model):
    version: int
    created_at: Timestamp | None = Field(default=None, description="Null if Tocsin 0.1.0 saved the version.")
    actor: str | None = Field(default=None, description="Who saved the version, as in the audit log.")
    deleted: bool = Field(default=False, description="Whether this version is a deletion, which has no body.")
    restored_from: int | None = Field(default=None, description="The version that a rollback restored.")


class FieldChange(Model):
    path: str = Field(examples=["steps.1.delay"])
    action: Literal["added", "removed", "changed"]
    before: Any = None
    after: Any = None
    patch: str | None = Field(default=None, description="For text with several lines, a unified diff.")
    secret: bool = Field(default=False, description="If true, `before` and `after` are withheld.")


class Diff(Model):
    changes: list[FieldChange]


class VersionDiff(Diff):
    from_: Annotated[int, Field(alias="from")]
    to: int


class Rollback(Model):
    version: int = Field(ge=1, le=MAX_VERSION, description="The version to restore.")
