import json


async def test_recipient_is_found_and_their_message_is_resent(run_cli, api):
    await api.create_recipient(name="Ana García")
    await api.create_workflow("note", "email", keep_content=True)
    await api.trigger("note")
    await api.wait_for_messages(1, "sent")
    assert (
        await run_cli("recipients", "garcia")
    ).stdout == "ana  Ana García  ana@example.test  +442079460123\n"
    assert "No recipient matches" in (await run_cli("recipients", "ben")).stderr
    assert "to a***@example.test" in (await run_cli("messages", "--address", "ANA@example.test")).stdout
    assert not (await run_cli("messages", "--address", "ben@example.test")).stdout

    original_id = json.loads((await run_cli("messages", "--json")).stdout)["id"]
    outputs = {(await run_cli("resend", original_id, "--idempotency-key", "k")).stdout for _ in range(2)}
    _, resent = await api.wait_for_messages(2, "sent")
    assert outputs == {f"{resent['id']}\n"}
