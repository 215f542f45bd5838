"""Checks provider settings that only the operator can allow for a tenant."""

import re

from tocsin.models.base import FieldErrors
from tocsin.models.provider_settings import ProviderSettings, SesSettings
from tocsin_runtime.settings import Settings


def validate_for_tenant(settings: ProviderSettings, tenant: str, deployment: Settings) -> FieldErrors:
    """Return an error if `settings` would use the host's AWS credentials in a way that is not allowed."""
    if not isinstance(settings, SesSettings) or settings.access_key_id is not None:
        return {}
    if tenant not in deployment.outbound.aws_role_tenants:
        message = (
            "set `access_key_id` and `secret_access_key`; to use the host's IAM role instead, the operator "
            f"must add {tenant} to TOCSIN_OUTBOUND__AWS_ROLE_TENANTS"
        )
        return {"settings.access_key_id": [message]}
    # Each request contains the role's session token. Other AWS host names can belong to any AWS customer.
    ses_endpoint = rf"https://email(-fips)?\.{settings.region}\.(amazonaws\.com(\.cn)?|api\.aws)"
    if settings.base_url and not (deployment.development or re.fullmatch(ses_endpoint, settings.base_url)):
        return {"settings.base_url": ["with the host's IAM role, this must be an SES endpoint of `region`"]}
    return {}
