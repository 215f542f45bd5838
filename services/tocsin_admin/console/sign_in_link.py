"""Creates single-use console sign-in links. This module has few imports, because `tocsin up` imports it."""

import time

from tocsin_events import ids
from tocsin_runtime.security.tokens import TokenSigner
from tocsin_runtime.settings import Settings

SIGNATURE_PURPOSE = "sign-in"
_LIFETIME_SECONDS = 3600


def create_sign_in_link(settings: Settings, tenant: str = "default") -> str:
    """Return a link that starts one admin session on `tenant`. It expires after one hour."""
    token = TokenSigner(settings).sign(
        SIGNATURE_PURPOSE, ids.generate_id(), tenant, int(time.time()) + _LIFETIME_SECONDS
    )
    return f"{settings.public_url}/console/sign-in/{token}"
