"""Validation of category names that the tenant has not defined."""

from tests.policy.support import ANA_PREFERENCES


async def test_unknown_name_errors_are_limited_to_five(api):
    await api.put("/v1/categories/orders", {})
    categories = {f"order{number}": {"digest": "daily"} for number in range(200)}
    problem = await api.patch(ANA_PREFERENCES, {"categories": categories}, status=400)
    assert len(problem["errors"]) == 5
