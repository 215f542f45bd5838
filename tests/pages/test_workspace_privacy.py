"""A link from one workspace's email exposes nothing about the recipient's other workspaces."""

from tocsin_runtime.security.tokens import UnsubscribeClaims


async def test_pages_show_only_the_workspace_of_the_link(api):
    await api.create_workflow("news", "email")
    await api.create_recipient()
    await api.put("/v1/workspaces/acme", {"name": "Acme"})
    await api.put("/v1/workspaces/clinic", {"name": "Clinic"})
    await api.put("/v1/branding", {"footer": "Clinic footer"}, workspace="clinic")
    preferences = {"quiet_hours": {"start": "13:37", "end": "14:00"}, "marketing": {"sms": True}}
    await api.patch("/v1/recipients/ana/preferences", preferences, workspace="clinic")
    content = {"subject": "Results", "text": "Results"}
    notification = {"key": "clinic-results", "to": "ana", "channels": ["email"], "content": content}
    await api.post("/v1/send", notification | {"workspace": "clinic", "idempotency_key": "1"})
    await api.wait_for_messages(1, "sent")

    async def get_page_text(workspace, suffix=""):
        token = api.stack.keys.issue_link_token(UnsubscribeClaims(api.tenant, "ana", workspace, "news"))
        response = await api.stack.http.get(f"/preferences/{token}{suffix}")
        assert response.status_code == 200
        return response.text.lower()

    private_texts = ["clinic footer", "clinic results", "13:37", "marketing by sms"]
    clinic_page = await get_page_text("clinic")
    assert [text for text in private_texts if text not in clinic_page] == []
    other_pages = await get_page_text("acme") + await get_page_text("acme", "/unsubscribe")
    assert [text for text in ["clinic", *private_texts] if text in other_pages] == []
