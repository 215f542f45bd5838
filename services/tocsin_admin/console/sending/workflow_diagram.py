"""Describes a workflow's steps for the diagram. The steps of a draft may be incomplete."""

from collections.abc import Iterator
from itertools import groupby, repeat

from pydantic import ValidationError

from tocsin.models.base import Json
from tocsin.models.steps.registry import STEP_TYPES
from tocsin.models.workflows import Fallback, Workflow
from tocsin.utils.labels import format_label


def _describe_fallback(fallback: Json, path: str, refs: Iterator[str | None]) -> Json:
    try:
        condition = Fallback.from_stored(fallback | {"steps": [{"channel": "email"}]}).describe()
    except ValidationError:
        condition = "…"
    return {"condition": condition, "stages": _group_block(fallback["steps"], f"{path}.steps", refs)}


def _describe_step(step: Json, path: str, refs: Iterator[str | None]) -> Json:
    kind = next(name for name in STEP_TYPES if name in step)
    description = {name: step.get(name) for name in ("channel", "template", "to", "if")} | {
        "path": path,
        "ref": next(refs) or step.get("ref"),
        "kind": kind,
        "summary": format_label(kind),
        "icon": STEP_TYPES[kind].icon,
    }
    if kind == "branch":
        description["cases"] = [
            {
                "if": case.get("if"),
                "stages": _group_block(case["steps"], f"{path}.branch.{index}.steps", refs),
            }
            for index, case in enumerate(step["branch"])
        ]
    elif step.get("fallback"):
        description["fallback"] = _describe_fallback(step["fallback"], f"{path}.fallback", refs)
    else:
        try:
            model = STEP_TYPES[kind].from_stored(step)
            description |= {"summary": model.describe(), "details": model.get_details()}
        except ValidationError:
            description["is_incomplete"] = True
    return description


def _group_block(block: list[Json], path: str, refs: Iterator[str | None]) -> list[list[Json]]:
    """`refs` yields the refs of the steps of `block`, including nested ones, in document order."""
    steps = [_describe_step(step, f"{path}.{index}", refs) for index, step in enumerate(block)]
    return [
        list(group) for _, group in groupby(steps, lambda step: step["kind"] == "channel" or step["path"])
    ]


def build_stages(workflow: Json) -> list[list[Json]]:
    """Return the steps of `workflow` as stages. Consecutive channel steps run together and form one stage."""
    refs: Iterator[str | None]
    try:
        refs = iter(Workflow.from_stored({"steps": workflow["steps"]}).get_step_refs())
    except ValidationError:
        refs = repeat(None)
    return _group_block(workflow["steps"], "steps", refs)
