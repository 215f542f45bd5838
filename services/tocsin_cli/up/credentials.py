"""Creation of the `default` tenant, its API key and credentials.json."""

import httpx

from tocsin_cli.up.output import print_progress
from tocsin_local.data_directory import DataDirectory
from tocsin_local.errors import LocalError
from tocsin_local.ports import HOST
from tocsin_runtime.security.tokens import TokenSigner
from tocsin_runtime.settings import Settings

TENANT = "default"
SCOPES = ["trigger", "read", "manage"]


def write_credentials(
    data_directory: DataDirectory, settings: Settings, kafka: dict[str, str] | None = None
) -> None:
    url, admin_key = f"http://{HOST}:{settings.port}", TokenSigner(settings).issue_admin_key()
    try:
        with httpx.Client(
            base_url=url, headers=_build_auth_headers(admin_key), trust_env=False, timeout=30
        ) as admin:
            api_key = _ensure_api_key(admin, data_directory.read_json("credentials.json").get("api_key"))
    except httpx.HTTPError as error:
        raise LocalError(f"Could not create the tenant `{TENANT}` and its key: {error}") from error
    credentials = {"url": url, "admin_key": admin_key, "api_key": api_key, **(kafka or {})}
    data_directory.write_json(
        "credentials.json", {name: value for name, value in credentials.items() if value}
    )


def _ensure_api_key(admin: httpx.Client, previous_key: str | None) -> str | None:
    """Create the tenant `default` if necessary and return an API key for it, or None if it was deleted.

    `previous_key` is reused if it is still valid, because applications may be configured with it.
    """
    if admin.get(f"/v1/tenants/{TENANT}").status_code == httpx.codes.NOT_FOUND:
        response = admin.put(f"/v1/tenants/{TENANT}", json={"name": "Default"})
        if response.status_code == httpx.codes.CONFLICT:
            print_progress(
                f"The tenant `{TENANT}` was deleted, so credentials.json contains only the admin key"
            )
            return None
        response.raise_for_status()
    elif (
        previous_key
        and not admin.get("/v1/settings", headers=_build_auth_headers(previous_key)).is_client_error
    ):
        return previous_key
    request = {"tenant": TENANT, "scopes": SCOPES, "name": "tocsin up"}
    return str(admin.post("/v1/keys", json=request).raise_for_status().json()["key"])


def _build_auth_headers(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"}
