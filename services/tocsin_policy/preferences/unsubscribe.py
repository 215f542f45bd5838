"""The preference changes that an unsubscribe link makes."""

from tocsin.models.base import Json
from tocsin_policy.preferences import store
from tocsin_policy.preferences.consent import WorkspaceWithdrawal, withdraw_consent
from tocsin_policy.preferences.schema import PreferenceSchema
from tocsin_policy.preferences.store import LINK_SOURCE, PreferenceEdit, PreferenceScope
from tocsin_runtime.audit.recording import ExplicitAuthor
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.security.tokens import EVERY_CATEGORY, Credential, UnsubscribeClaims
from tocsin_runtime.validation.merge_patch import apply_merge_patch

_DISABLE_EMAIL = {"channels": {"email": False}}
_INHERIT_EMAIL = {"channels": {"email": None}}


async def apply_unsubscribe(tx: Transaction, claims: UnsubscribeClaims, schema: PreferenceSchema) -> None:
    """Disable email for the categories in `claims` and, for marketing, withdraw consent."""
    tenant, recipient = claims.tenant, claims.recipient
    author = ExplicitAuthor(tenant, Credential("link", tenant, recipient=recipient).actor)
    scopes = [PreferenceScope(recipient), *await store.list_workspace_scopes(tx, tenant, [recipient])]
    edits = []
    for scope, before in (await store.lock_documents(tx, tenant, scopes)).items():
        patch = _build_opt_out_patch(before, claims.category, schema, is_general=not scope.workspace)
        after = store.prune_document(apply_merge_patch(before, patch))
        edits.append(PreferenceEdit(scope, before, after, LINK_SOURCE, tx.now))
    await store.save_documents(tx, author, edits)
    if claims.marketing:
        await withdraw_consent(
            tx, author, recipient, ["email"], LINK_SOURCE, WorkspaceWithdrawal.REMOVE_ENTRY
        )


def _build_opt_out_patch(
    document: Json, category: str | None, schema: PreferenceSchema, *, is_general: bool
) -> Json:
    """Return a patch that disables email for `category`, which is a comma-separated list or `EVERY_CATEGORY`.

    `is_general` is True if `document` is the recipient's general document, which stores the opt-out. In every
    document, the patch also removes the values that would override the opt-out.
    """
    if not category:
        return {}
    if category == EVERY_CATEGORY:
        patch: Json = {
            section: dict.fromkeys(document.get(section, ()), _INHERIT_EMAIL)
            for section in ("categories", "workflows")
        }
        return patch | (_DISABLE_EMAIL if is_general else _INHERIT_EMAIL)
    names = category.split(",")
    workflow_keys = [
        workflow.key for name in names for workflow in schema.workflows_by_category.get(name, ())
    ]
    # A workspace document that enables all email overrides the general document, so it needs the opt-out too.
    needs_opt_out = is_general or document.get("channels", {}).get("email")
    return {
        "categories": dict.fromkeys(names, _DISABLE_EMAIL if needs_opt_out else _INHERIT_EMAIL),
        "workflows": dict.fromkeys(workflow_keys, _INHERIT_EMAIL),
    }
