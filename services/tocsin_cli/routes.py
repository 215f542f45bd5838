"""The path prefixes of each service. All proxy and Ingress configuration is generated from this table."""


def _build_api_paths(*segments: str) -> tuple[str, ...]:
    return tuple(f"/v1/{segment}" for segment in segments)


ROUTES: dict[str, tuple[str, ...]] = {
    "ingestion": _build_api_paths(
        "trigger", "send", "events", "cancel", "audiences", "campaigns", "workflows", "sources"
    ),
    "policy": _build_api_paths(
        "recipients",
        "workspaces",
        "preferences",
        "categories",
        "segments",
        "explain",
        "suppressions",
        "pauses",
        "unsubscribe",
    ),
    "scheduler": _build_api_paths("fetch-secret"),
    "renderer": (*_build_api_paths("templates", "layouts", "branding"), "/l"),
    "sender": _build_api_paths("providers", "provider-types", "callbacks", "endpoints", "sandbox"),
    "inbox": _build_api_paths("inbox", "centrifugo"),
    "ledger": _build_api_paths("messages", "runs", "stats", "failures", "status-webhooks", "audit"),
    "admin": (
        *_build_api_paths("tenants", "keys", "members", "settings", "tokens", "exports", "clock"),
        "/console",
        "/preferences",
    ),
}
