"""`GET /v1/recipients` finds people by what an operator would type."""

import pytest

from tests.ledger.reports import list_all
from tests.support.stack import wait_until

RECIPIENTS = [
    {"id": "ana", "name": "Ana García-López", "email": "Ana@example.test", "phone": "+442079460123"},
    {"id": "anastasia", "name": "Анастасия Ёлкина", "email": "nastya@example.test", "phone": "+79161234567"},
    {"id": "a1", "name": "Anabel O\u2019Brien", "email": "josé@example.test", "workspace": "acme"},
    {"id": "CRM-42", "name": "Søren Groß", "email": "jose@example.test", "workspace": "acme"},
    {"id": "mx", "name": "Οδυσσέας Nguyễn", "phone": "+5491123456789", "workspace": "other"},
    {"id": "50%_", "name": "山田 太郎", "email": "x@bücher.test"},
    {"id": "long", "name": "\u3316" * 255},
    {"id": "blank", "name": " - "},
]


@pytest.fixture(scope="module")
async def tenant(stack):
    api, other = await stack.create_tenant(), await stack.create_tenant()
    await api.post("/v1/recipients", {"recipients": RECIPIENTS})
    await other.post(
        "/v1/recipients", {"recipients": [item | {"id": f"x{item['id']}"} for item in RECIPIENTS]}
    )
    return api


async def find_ids(api, **filters):
    return [recipient["id"] for recipient in await list_all(api, "/v1/recipients", **filters)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ana", ["ana", "a1", "anastasia"]),
        ("crm-42", ["CRM-42"]),
        ("MX", ["mx"]),
        ("  ANA@Example.TEST ", ["ana"]),
        ("Ana García <ana@example.test>", ["ana"]),
        ("nast", ["anastasia"]),
        ("x@xn--bcher-kva.test", ["50%_"]),
        ("lopez   GARCIA", ["ana"]),
        ("ana gar", ["ana"]),
        ("Garci\u0301a", ["ana"]),
        ("ЕЛКИНА", ["anastasia"]),
        ("ΟΔΥΣΣΕΑΣ", ["mx"]),
        ("nguyen", ["mx"]),
        ("soren gross", ["CRM-42"]),
        *((text, ["a1"]) for text in ("o'brien", "obrien", "brien")),
        ("太郎", ["50%_"]),
        ("\u3316" * 255, ["long"]),
        *((text, ["ana"]) for text in ("020 7946 0123", "+44 (0)20 7946-0123", "00442079460123", "460123")),
        ("\u202a+44 20 7946 0123\u202c", ["ana"]),
        ("0123", ["ana"]),
        ("8 (916) 123-45-67", ["anastasia"]),
        ("+54 11 2345 6789", ["mx"]),
        ("50%", ["50%_"]),
        *(
            (text, [])
            for text in ("%", "_", "ana smith", "example.test", "+33 20 7946 0123", "' & !:* \\ {}", " ")
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
async def test_text_finds_recipients_with_best_match_first(tenant, text, expected):
    assert await find_ids(tenant, q=text) == expected


async def test_exact_filters_and_their_combinations(tenant):
    assert await find_ids(tenant, email=" ana@EXAMPLE.test") == ["ana"]
    assert await find_ids(tenant, email="jose@example.test") == ["CRM-42"]
    assert await find_ids(tenant, email="JOSÉ@example.test") == ["a1"]
    assert await find_ids(tenant, phone="+44 20 7946 0123") == ["ana"]
    assert await find_ids(tenant, phone=" 442079460123") == ["ana"]
    assert await find_ids(tenant, workspace="acme", limit=1) == ["CRM-42", "a1"]
    assert await find_ids(tenant, workspace="acme", q="ana") == ["a1"]
    assert await find_ids(tenant, workspace="acme", email="ana@example.test") == []
    assert await find_ids(tenant, phone="+442079460123", email="ana@example.test", q="garcia") == ["ana"]


@pytest.mark.parametrize(
    "filters", [{"email": "ana"}, {"phone": "020 7946 0123"}, {"q": "a" * 321}, {"q": ""}]
)
async def test_invalid_filter_is_rejected_by_name(tenant, filters):
    assert [*(await tenant.get("/v1/recipients", status=400, **filters))["errors"]] == [*filters]


async def test_national_number_uses_phone_region(api):
    await api.create_recipient(phone="+36201234567")
    await api.patch("/v1/settings", {"phone_region": "HU"})
    await wait_until(lambda: find_ids(api, q="06 20 123 4567"))
    assert await find_ids(api, phone="06 20 123 4567") == ["ana"]


async def test_search_follows_changes_and_erasure(api):
    await api.create_recipient(name="Ana Old")
    await api.patch("/v1/recipients/ana", {"name": "Ana New", "email": None})
    assert [await find_ids(api, q=text) for text in ("old", "ana@example.test", "new")] == [[], [], ["ana"]]
    await api.delete("/v1/recipients/ana")
    assert await find_ids(api, q="new") == []


async def test_pages_of_large_workspace_list_each_match_once(api):
    for start in (0, 600):
        rows = [
            {
                "id": f"p{n}",
                "workspace": "large",
                "name": ("Lee", "Leeds", "Kim")[n % 3],
                "email": f"lee{n}@a.test",
            }
            for n in range(start, start + 600)
        ]
        await api.post("/v1/recipients", {"recipients": rows})
    await api.create_recipient("outsider", name="Lee")
    found = await find_ids(api, q="lee", workspace="large", limit=350)
    assert [int(id[1:]) % 3 for id in found] == [0] * 400 + [1] * 400 + [2] * 400
    assert len(set(found)) == 1200


async def test_conditional_profile_writes(api):
    await api.create_recipient()
    stale = {"If-Match": (await api.request("GET", "/v1/recipients/ana")).headers["etag"]}
    assert (await api.request("PATCH", "/v1/recipients/ana", stale, json={"name": "Ana"})).status_code == 200
    for method, headers in [
        ("PATCH", stale),
        ("PUT", stale),
        ("DELETE", stale),
        ("PUT", {"If-None-Match": "*"}),
    ]:
        response = await api.request(method, "/v1/recipients/ana", headers, json={"name": "Other"})
        assert response.status_code == 412, method
    assert (await api.get("/v1/recipients/ana"))["name"] == "Ana"
