import re
import subprocess
import sys
from typing import Literal

from pydantic import BaseModel

from scripts.generate.typescript import PACKAGE_DIRECTORY
from tests.typescript.support import TSC, build_environment, run_command
from tocsin_cli.typescript.workflow_types import format_workflow_types

EXAMPLES = PACKAGE_DIRECTORY.parents[1] / "examples"
PRINT_TYPES = (sys.executable, "-m", "tocsin_cli", "schema", "--typescript")


class Comment(BaseModel):
    """Ends a comment: */ syntax error"""

    text: str
    replies: list[Comment] = []


class Deal(BaseModel):
    amount: int
    stage: Literal["won", "lost"] = "won"
    position: tuple[float, float] | None = None
    prices: dict[str, float] = {}
    comment: Comment | None = None


SCHEMAS = {
    "deal-won": Deal.model_json_schema(),
    "deal.won": {"required": ["order"]},
    "comment": Comment.model_json_schema(),
    "2fa": {
        "properties": {'a "b"': {"type": ["string", "null"]}, "never": False},
        "additionalProperties": True,
    },
    "contact": {
        "properties": {"email": {"type": "string"}, "phone": {"$ref": "#/properties/email"}},
        "anyOf": [{"required": ["email"]}, {"required": ["phone"]}],
    },
    "untyped": None,
}
VALID_CALLS = [
    'trigger("deal-won", { to: "ana", data: { amount: 1 }, send_at: new Date() })',
    'trigger("deal-won", { to: ["ana", { audience: "a" }], data: { amount: 1, position: [1, 2] } })',
    'trigger("deal.won", { to: "ana", data: { order: 1, other: 2 } })',
    'trigger("deal.won", { to: "ana", data: {} as Order })',
    'trigger("comment", { to: "ana", data: { text: "", replies: [{ text: "" }] } })',
    'trigger("2fa", { to: "ana", data: { \'a "b"\': null, other: 1 } })',
    'trigger("contact", { to: "ana", data: { phone: "1" } })',
    'trigger("untyped", { to: "ana" })',
    'triggerBatch([{ workflow: "untyped", to: "a" }, { workflow: "comment", to: "a", data: { text: "" } }])',
]
INVALID_CALLS = [
    'trigger("deal-wno", { to: "ana", data: { amount: 1 } })',
    'trigger("deal-won", { to: "ana" })',
    'trigger("deal-won", { data: { amount: 1 } })',
    'trigger("deal-won", { to: "ana", data: { amount: "1" } })',
    'trigger("deal-won", { to: "ana", data: { amount: 1, stgae: "won" } })',
    'trigger("deal-won", { to: "ana", data: { amount: 1, stage: "open" } })',
    'trigger("deal-won", { to: "ana", data: { amount: 1, position: [1, 2, 3] } })',
    'trigger("deal-won", { to: "ana", data: { amount: 1, prices: { eur: "1" } } })',
    'trigger("deal.won", { to: "ana", data: {} })',
    'trigger("comment", { to: "ana", data: { text: "", replies: [{ text: 1 }] } })',
    'trigger("2fa", { to: "ana", data: { never: 1 } })',
    'trigger("contact", { to: "ana", data: {} })',
    'trigger("contact", { to: "ana", data: { phone: 1 } })',
    'triggerBatch([{ workflow: "comment", to: "ana", data: { amount: 1 } }])',
    'explain("deal-won", { to: "ana", data: { amount: "1" } })',
]


def test_exactly_the_wrong_triggers_fail_to_compile(project):
    lines = [
        'import { Client } from "tocsin";',
        'import type { Workflows } from "./workflows.ts";',
        "interface Order { order: string }",
        "const client = new Client<Workflows>();",
        *(f"client.{call};" for call in VALID_CALLS + INVALID_CALLS),
    ]
    (project / "workflows.ts").write_text(format_workflow_types(SCHEMAS))
    (project / "main.ts").write_text("\n".join(lines))
    output = subprocess.run([TSC, "--pretty", "false"], cwd=project, capture_output=True, text=True).stdout
    errors = re.findall(r"^(\S+)\((\d+),\d+\): error", output, re.MULTILINE)
    assert {name for name, _ in errors} == {"main.ts"}, output
    assert {lines[int(number) - 1] for _, number in errors} == {f"client.{call};" for call in INVALID_CALLS}


async def test_command_prints_the_same_types_from_files_and_from_the_server(api):
    await api.create_workflow(
        "order-shipped", "in_app", data_schema={"type": "object", "required": ["order"]}
    )
    expected = (EXAMPLES / "react/workflows.ts").read_text()
    assert await run_command(*PRINT_TYPES, env=build_environment(api)) == expected
    assert await run_command(*PRINT_TYPES, EXAMPLES / "order-shipped.yaml") == expected
