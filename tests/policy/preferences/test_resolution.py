"""Preference resolution, compared with a reference implementation of the precedence order."""

from hypothesis import given
from hypothesis import strategies as st

from tests.providers import specs
from tocsin_policy.evaluation.loader import ContextData, RecipientData, WorkspaceData, _build_tenant_context
from tocsin_policy.evaluation.local_time import TimeRange
from tocsin_policy.preferences import resolution
from tocsin_runtime.validation.merge_patch import apply_merge_patch


def build_optional_dicts(**fields):
    return st.fixed_dictionaries({}, optional=fields)


channel_flags = build_optional_dicts(email=st.booleans(), sms=st.booleans())
section_fields = {"channels": channel_flags, "digest": st.sampled_from(["off", "hourly", "daily", "weekly"])}
times = st.sampled_from(["07:00", "22:00"])
document = build_optional_dicts(
    **section_fields,
    categories=build_optional_dicts(
        deals=build_optional_dicts(**section_fields), other=build_optional_dicts(**section_fields)
    ),
    workflows=build_optional_dicts(
        won=build_optional_dicts(**section_fields), deals=build_optional_dicts(**section_fields)
    ),
    marketing=channel_flags,
    quiet_hours=st.fixed_dictionaries({"start": times, "end": times}),
)


def find_first_value(documents, *paths):
    for node in documents:
        for path in paths:
            value = node
            for part in path.split("."):
                value = value.get(part) if isinstance(value, dict) else None
            if value is not None:
                return value
    return None


@given(st.lists(document, min_size=6, max_size=6), st.booleans(), st.sampled_from(["off", "never", "daily"]))
def test_resolution_uses_the_first_layer_that_sets_a_value(documents, in_workspace, default):
    other_workspace, current_workspace, general, workspace, parent, tenant = documents
    data = ContextData()
    data.tenants["t"] = _build_tenant_context([0, None, tenant, None, None, None])
    data.recipients["t", "ana"] = RecipientData(
        {}, {"": general, "w": current_workspace, "other": other_workspace}
    )
    data.workspaces["t", "w"] = WorkspaceData({"parent": "p"}, workspace, parent)
    layers = data.build_recipient_context("t", "ana", "w" if in_workspace else None, {}).layers
    personal = [current_workspace, general] if in_workspace else [general]
    order = [current_workspace, general, workspace, parent, tenant] if in_workspace else [general, tenant]

    is_enabled = find_first_value(
        order, "workflows.won.channels.sms", "categories.deals.channels.sms", "channels.sms"
    )
    assert resolution.resolve_channel(layers, "won", "deals", "sms").value == (is_enabled is not False)
    digest = find_first_value(order, "workflows.won.digest", "categories.deals.digest", "digest") or default
    assert resolution.resolve_digest(layers, "won", "deals", default).value == (
        "off" if default == "never" else digest
    )
    assert resolution.resolve_consent(layers, "email").value == (
        find_first_value(personal, "marketing.email") is True
    )
    quiet = find_first_value(order, "quiet_hours")
    expected = TimeRange(**quiet) if quiet and quiet["start"] != quiet["end"] else None
    assert resolution.resolve_quiet_hours(layers).value == expected


@specs.needs_specs
def test_merge_patch_matches_rfc_7396_examples():
    for case in specs.load_spec("vector-rfc7396-merge-patch")["cases"]:
        assert apply_merge_patch(case["original"], case["patch"]) == case["result"]
