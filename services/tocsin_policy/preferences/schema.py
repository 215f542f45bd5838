"""The workflows and categories that a tenant's preference documents can refer to."""

from collections import defaultdict
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from tocsin.models.base import Channel
from tocsin.models.policy import Category
from tocsin.models.steps.fetch import FetchStep
from tocsin_policy.preferences.direct_send_keys import list_direct_send_keys
from tocsin_runtime.definitions.compiled_workflow import CompiledWorkflow
from tocsin_runtime.runtime import Runtime


class SchemaWorkflow(NamedTuple):
    """A workflow, or a key used with `POST /v1/send`."""

    key: str
    category: str
    channels: set[Channel]
    digest: str = "off"
    is_marketing: bool = False
    is_listed: bool = True
    """False if the key must be hidden from the recipient, who only has a preference for its category."""
    workspace_channels: AbstractSet[Channel] = frozenset()
    """The `channels` that only steps with `to: workspace` use."""
    fetches_addresses: bool = False


def _summarize_workflow(compiled: CompiledWorkflow) -> SchemaWorkflow:
    workflow, steps = compiled.workflow, compiled.channel_steps.values()
    channels = {step.channel for step in steps}
    return SchemaWorkflow(
        compiled.key,
        compiled.category,
        channels,
        digest="never" if workflow.urgent else workflow.digest,
        is_marketing=workflow.marketing,
        workspace_channels=channels - {step.channel for step in steps if not step.to},
        fetches_addresses=any(
            isinstance(step, FetchStep) and step.fetch.as_ == "recipient" for step in compiled.steps
        ),
    )


@dataclass
class PreferenceSchema:
    categories: dict[str, Category]
    workflows_by_category: dict[str, list[SchemaWorkflow]]
    has_definitions: bool
    """True if the tenant has saved a workflow or a category. If False, validation accepts unknown names."""

    @classmethod
    async def load(
        cls, runtime: Runtime, tenant: str, recipient: str | None = None, workspace: str | None = None
    ) -> Self:
        """Load the schema of `tenant`. `recipient` and `workspace` filter the direct send keys."""
        db, workflows = runtime.db, defaultdict[str, list[SchemaWorkflow]](list)
        compiled_workflows = await runtime.definitions.list_current_workflows(db, tenant)
        for compiled in compiled_workflows:
            workflows[compiled.category].append(_summarize_workflow(compiled))
        for key in await list_direct_send_keys(db, tenant, recipient, workspace):
            if all(existing.key != key.name for existing in workflows[key.category]):
                workflows[key.category].append(
                    SchemaWorkflow(key.name, key.category, set(key.channels), is_listed=key.is_listed)
                )
        rows = await db.fetch("SELECT name, body FROM categories WHERE tenant = $1", tenant)
        saved = {name: Category.from_stored(body) for name, body in rows}
        categories = {name: saved.get(name) or Category() for name in sorted({*saved, *workflows})}
        return cls(categories, workflows, has_definitions=bool(compiled_workflows or saved))

    @cached_property
    def listed_workflows(self) -> dict[str, SchemaWorkflow]:
        return {
            workflow.key: workflow
            for workflows in self.workflows_by_category.values()
            for workflow in workflows
            if workflow.is_listed
        }

    def is_required(self, category: str) -> bool:
        workflows = self.workflows_by_category.get(category, [])
        is_only_marketing = bool(workflows) and all(workflow.is_marketing for workflow in workflows)
        return category in self.categories and self.categories[category].required and not is_only_marketing
