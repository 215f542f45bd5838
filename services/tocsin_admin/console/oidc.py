"""The OpenID Connect client: the authorization code flow, with PKCE, `state` and `nonce`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

lazy import httpx2
lazy from authlib.common.errors import AuthlibBaseError
lazy from authlib.integrations.starlette_client import OAuth

from tocsin_admin.members import Identity, parse_identity
from tocsin_runtime.runtime import Runtime

CALLBACK_PATH = "/console/oidc/callback"

_TIMEOUT_SECONDS = 8
# Some providers reject a scope that they do not know, and others omit the groups without these scopes.
_OPTIONAL_SCOPES = ("profile", "groups")


class OidcError(Exception):
    """The provider is unreachable or misconfigured, or its response is invalid."""


class AuthorizationRequest(NamedTuple):
    url: str
    state: str
    nonce: str
    code_verifier: str


class OidcClient:
    """A runtime component, so that the provider's metadata and keys are fetched once."""

    def __init__(self, runtime: Runtime) -> None:
        self._log = runtime.log
        self._settings = settings = runtime.settings.oidc
        self._redirect_uri = runtime.settings.public_url + CALLBACK_PATH
        self._app: Any = OAuth().register(
            "oidc",
            client_id=settings.client_id,
            client_secret=settings.client_secret.get_secret_value(),
            server_metadata_url=f"{settings.issuer.rstrip('/')}/.well-known/openid-configuration",
            client_kwargs={"code_challenge_method": "S256", "timeout": _TIMEOUT_SECONDS},
        )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (AuthlibBaseError, httpx2.HTTPError, ValueError) as error:
            cause = str(error).partition("\n")[0].rstrip(": .") or type(error).__name__
            self._log.warning("oidc.failed", error=cause)
            raise OidcError(cause) from None

    async def create_authorization_request(self, prompt: str | None) -> AuthorizationRequest:
        with self._translate_errors():
            supported_scopes = (await self._app.load_server_metadata()).get("scopes_supported", ())
            scopes = self._settings.scopes or [
                "email",
                *(scope for scope in _OPTIONAL_SCOPES if scope in supported_scopes),
            ]
            fields = await self._app.create_authorization_url(
                self._redirect_uri, scope=" ".join(dict.fromkeys(["openid", *scopes])), prompt=prompt
            )
        return AuthorizationRequest(**fields)

    async def fetch_identity(self, code: str, nonce: str, code_verifier: str) -> Identity:
        """Exchange `code` for an ID token, and validate its signature, issuer, audience, expiry and nonce."""
        with self._translate_errors():
            token = await self._app.fetch_access_token(
                self._redirect_uri, code=code, code_verifier=code_verifier
            )
            if not (claims := await self._app.parse_id_token(token, nonce)):
                raise ValueError("the token response has no ID token")
            userinfo = {}
            if "userinfo_endpoint" in await self._app.load_server_metadata():
                # Authlib checks that the response has the subject of token["userinfo"].
                userinfo = await self._app.userinfo(token=token | {"userinfo": claims})
        return parse_identity(claims, userinfo, self._settings)
