from pathlib import Path


async def test_segment_is_applied_before_its_campaign(run_cli, api, pytestconfig):
    example = pytestconfig.rootpath / "examples/inactive-trials.yaml"
    assert "5 created" in (await run_cli("apply", example)).stdout
    assert "5 unchanged" in (await run_cli("apply", example)).stdout
    assert (await api.post("/v1/campaigns/trial-nudge/start"))["segment"] == "inactive-trials"


async def test_invalid_filter_and_missing_segment_are_reported(run_cli, pytestconfig):
    text = (pytestconfig.rootpath / "examples/inactive-trials.yaml").read_text()
    Path("trials.yaml").write_text(
        text.replace("attributes.plan", "plan").replace("segment: inactive", "segment: idle")
    )
    result = await run_cli("apply", "trials.yaml", code=1)
    assert "a recipient has no field 'plan'" in result.stderr
    assert "there is no segment 'idle-trials'" in result.stderr


async def test_trigger_takes_a_segment(run_cli, api):
    await api.create_recipient("ana")
    await api.create_workflow("note", "email")
    await api.put("/v1/segments/all", {"filter": "true"})
    await run_cli("trigger", "note", "--segment", "all")
    assert [message["recipient"] for message in await api.wait_for_messages(1, "sent")] == ["ana"]
