"""The workflow editor."""

from typing import ClassVar

from tocsin.models.base import Json
from tocsin.models.steps.registry import STEP_TYPES
from tocsin.models.workflows import SavedWorkflow, Workflow
from tocsin_admin.console.editors.base import Editor, Section
from tocsin_admin.console.editors.form import find_invalid_json
from tocsin_admin.console.editors.schema import Presentation
from tocsin_admin.console.sending.workflow_diagram import build_stages
from tocsin_admin.web.html import build_url
from tocsin_runtime.definitions.yaml_format import format_yaml

_STEP_LABELS = {"channel": "Message", "wait_for": "Wait for an event", "delay_until": "Delay until a time"}
_EVENT_EXPRESSION = "An expression over `data` and `event`."
_STEP_KEY = Presentation(hint="An expression. Each of its values is counted separately.")


class WorkflowEditor(Editor):
    kind = "workflow"
    model = Workflow
    response_model = SavedWorkflow
    page_template = "editors/workflow.html"
    deletion_warning = "New triggers will be rejected. Runs in progress continue."
    presentations: ClassVar = {
        **{
            model.__name__: Presentation(
                _STEP_LABELS.get(name) or name.replace("_", " ").capitalize(), icon=model.icon
            )
            for name, model in STEP_TYPES.items()
        },
        "Workflow.description": Presentation(is_primary=True),
        "Workflow.category": Presentation(
            hint="Recipients set their preferences by category. Default: the key.",
            is_primary=True,
            suggestions="categories",
        ),
        "urgent": Presentation(hint="Send first, and skip quiet hours and digests."),
        "marketing": Presentation(hint="Require marketing consent."),
        "digest": Presentation(
            hint="The default frequency. With `never`, recipients cannot choose a digest."
        ),
        "stop_on_read": Presentation(hint="Skip later steps once the recipient, or anyone, reads a message."),
        "expires_at": Presentation(
            hint="An expression, in place of a duration.", placeholder="data.starts_at"
        ),
        "data_schema": Presentation(hint="A JSON Schema that the data of each trigger must match."),
        "except": Presentation("Except on", "One date on each line, such as 2026-12-24."),
        "steps": Presentation(item_label="step"),
        "ref": Presentation(hint="Its name in conditions."),
        "if": Presentation("Only if", placeholder="data.total > 100"),
        "template": Presentation(is_primary=True, suggestions="templates"),
        "fallback": Presentation(is_primary=True),
        "Fallback.on": Presentation("If the message is", is_primary=True),
        "Fallback.within": Presentation(is_primary=True),
        "Fallback.steps": Presentation(item_label="fallback step"),
        "delay": Presentation("Duration"),
        "DelayUntil.at": Presentation("Time", "An expression.", "data.starts_at"),
        "DelayUntil.offset": Presentation(
            hint="Added to the time. `-1h` is an hour before.", is_primary=True
        ),
        "Batch.key": _STEP_KEY,
        "Throttle.key": _STEP_KEY,
        "Throttle.limit": Presentation(is_primary=True),
        "WaitFor.event": Presentation(placeholder="invoice.paid"),
        "WaitFor.key": Presentation(placeholder="data.invoice_id"),
        "WaitFor.event_key": Presentation(placeholder="data.id"),
        "branch": Presentation(item_label="case"),
        "BranchCase": Presentation("Case"),
        "BranchCase.if": Presentation(
            "Condition", "Leave it empty in the last case to mean “otherwise”.", 'data.plan == "pro"', True
        ),
        "events": Presentation("Triggered by", item_label="event", is_primary=True),
        "EventRule": Presentation("Event", icon="start"),
        "cancel_events": Presentation("Cancelled by", item_label="cancel event", is_primary=True),
        "CancelRule": Presentation("Cancel event", icon="error"),
        "type": Presentation("Event type", placeholder="order.shipped"),
        "EventRule.to": Presentation("Recipients", _EVENT_EXPRESSION, "data.customer_id"),
        "cancellation_key": Presentation(hint=_EVENT_EXPRESSION, placeholder="data.order_id"),
    }

    def build_sections(self) -> list[Section]:
        return [
            self.build_section("Workflow", exclude=("steps", "events", "cancel_events")),
            self.build_section("Steps", "steps"),
            self.build_section("Events", "events", "cancel_events"),
        ]

    async def build_context(self) -> Json:
        document = self.draft.document
        ordered_fields = {name: document[name] for name in self.schema.children if name in document}
        definition = {"kind": self.kind, "key": self.key} | ordered_fields | document
        return {
            "workflow": definition,
            "stages": build_stages(document),
            "yaml": None if find_invalid_json(document) else format_yaml(definition),
        }

    def get_saved_url(self, key: str) -> str:
        return build_url("workflows", key)

    def describe_save(self, saved: Json) -> str:
        return f"Version {saved['version']} is saved. The next trigger uses it."
