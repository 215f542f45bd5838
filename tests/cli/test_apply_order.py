"""Changes that the server accepts only in a certain order, or in a certain state."""

from pathlib import Path

import pytest

LAYOUT = "- {kind: layout, key: base, text: Hi, html: <p>Hi</p>}\n"
TEMPLATE = (
    """- {kind: template, key: note, channels: {email: {subject: Hi, FIELD: '{% include "base" %}'}}}\n"""
)
OTHER_TEMPLATE = "- {kind: template, key: other, channels: {sms: {text: Hi}}}\n"
HTML_ONLY = "- {kind: layout, key: base, html: <p>Hi</p>}\n"
TEXT_ONLY = "- {kind: layout, key: base, text: Hi}\n"
USES_HTML, USES_TEXT = (TEMPLATE.replace("FIELD", field) for field in ("html", "text"))
OUTER_LAYOUT = """- {kind: layout, key: outer, text: Hi, html: '{% include "base" %}'}\n"""


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (LAYOUT + USES_HTML, TEXT_ONLY + USES_TEXT),
        (HTML_ONLY + USES_HTML, TEXT_ONLY + USES_TEXT),
        (LAYOUT + USES_HTML, TEXT_ONLY + OTHER_TEMPLATE),
        (LAYOUT + OUTER_LAYOUT, TEXT_ONLY),
    ],
    ids=["removed", "replaced", "template_pruned", "layout_pruned"],
)
async def test_layout_field_is_removed_together_with_its_use(run_cli, before, after):
    for definitions in before, after:
        Path("a.yaml").write_text(definitions)
        await run_cli("apply", "a.yaml", "--prune")
    await run_cli("apply", "a.yaml", "--prune", "--check")


@pytest.mark.parametrize("dependent", [USES_HTML, OUTER_LAYOUT], ids=["template", "layout"])
async def test_check_reports_removed_layout_field_that_a_saved_definition_uses(run_cli, dependent):
    Path("a.yaml").write_text(LAYOUT + dependent)
    await run_cli("apply", "a.yaml")
    Path("a.yaml").write_text(TEXT_ONLY)
    assert "the saved " in (await run_cli("apply", "a.yaml", "--check", code=2)).stderr


async def test_check_reports_change_to_cancelled_campaign(run_cli, api):
    await api.create_workflow("news", "email")
    await api.put("/v1/campaigns/launch", {"workflow": "news", "audience": "all"})
    await api.post("/v1/campaigns/launch/cancel")
    Path("a.yaml").write_text("{kind: campaign, key: launch, workflow: news, audience: other}")
    assert "the campaign is cancelled" in (await run_cli("apply", "a.yaml", "--check", code=2)).stderr
