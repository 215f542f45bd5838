from tests.inbox.support import create_recipient_client, deliver_items, list_titles


async def test_category_filters_the_list_and_its_pages_but_not_the_counts(api):
    [read_id, *_] = await deliver_items(api, "o1", "o2", category="orders")
    await deliver_items(api, "t1", category="tips")
    await deliver_items(api, "o3", category="orders", workspace="acme")
    await deliver_items(api, "o4", category="orders", workspace="beta")
    await api.post(f"/v1/inbox/ana/{read_id}/read")
    ana = await create_recipient_client(api, workspace="acme")
    page = await ana.get("/v1/inbox/ana", category="orders", limit=2)
    assert ([item["title"] for item in page["items"]], page["unread"]) == (["o3", "o2"], 3)
    assert await list_titles(ana, category="orders", cursor=page["next"]) == ["o1"]
    assert await list_titles(ana, category="orders", unread=True) == ["o3", "o2"]
    assert await list_titles(ana, category="other") == []
    assert list((await ana.get("/v1/inbox/ana", category="a b", status=400))["errors"]) == ["category"]


async def test_marking_all_with_a_category_does_not_mark_other_categories(api):
    await deliver_items(api, "o1", "o2", category="orders")
    await deliver_items(api, "t1", category="tips")
    assert await api.post("/v1/inbox/ana/seen-all", category="tips") == {"unread": 3, "unseen": 2}
    assert await api.post("/v1/inbox/ana/read-all", category="orders") == {"unread": 1, "unseen": 0}
    assert await list_titles(api, unread=True) == ["t1"]
