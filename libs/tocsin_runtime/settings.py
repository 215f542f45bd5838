"""Settings read from TOCSIN_* variables. docs/configuration.md is generated from the field descriptions."""

import ipaddress
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import quote, urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    IPvAnyNetwork,
    SecretStr,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from tocsin.models.base import Duration, parse_duration
from tocsin.models.settings import RetentionPeriod
from tocsin.utils.urls import is_http_url
from tocsin_runtime.database.url import parse_database_url

DEFAULT_TOPIC_PREFIX = "tocsin"

_INTERNAL_DOMAIN_SUFFIXES = (".localhost", ".local", ".internal", ".svc")
# Cloud instance metadata endpoints, which serve the machine's credentials.
_METADATA_ADDRESSES = [ipaddress.ip_address(address) for address in ("169.254.169.254", "fd00:ec2::254")]


def _split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


type CommaSeparated[T] = Annotated[list[T], NoDecode, BeforeValidator(_split_commas)]
Port = Annotated[int, Field(ge=0, le=65535)]


class ConfigurationError(Exception):
    """The configuration prevents startup. The message states which setting to change."""


def is_internal_host(host: str) -> bool:
    """Return whether `host` is a non-public IP address, a single-label name or an internal domain name."""
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith(_INTERNAL_DOMAIN_SUFFIXES)


def _list_failed_checks(*checks: tuple[object, str]) -> list[str]:
    return [message for is_satisfied, message in checks if not is_satisfied]


def _require_match(pattern: str, requirement: str) -> AfterValidator:
    def validate_text(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(requirement)
        return text

    return AfterValidator(validate_text)


def _validate_broker_address(address: str) -> str:
    match = re.fullmatch(r"(?:[\w-]{1,63}(?:\.[\w-]{1,63})*\.?|\[[0-9a-fA-F:.]+\])(?::(\d{1,5}))?", address)
    if not match or not 0 < int(match[1] or 9092) <= 65535:
        raise ValueError("each broker must be host:port, without a scheme")
    return address


def format_kafka_variable(field_name: str) -> str:
    return f"TOCSIN_KAFKA__{field_name.upper()}"


class KafkaSettings(BaseModel, extra="forbid", hide_input_in_errors=True):
    bootstrap_servers: CommaSeparated[Annotated[str, AfterValidator(_validate_broker_address)]] = Field(
        [], description="Brokers, as `host:port`. If empty, events stay within one process."
    )
    tls: bool = Field(False, description="Connect with TLS, and verify the broker's host name.")
    ca_file: Path | None = Field(None, description="A CA certificate to trust instead of the system's.")
    cert_file: Path | None = Field(None, description="A client certificate, for mutual TLS.")
    key_file: Path | None = Field(None, description="The private key of the client certificate.")
    ca_pem: str = Field("", description="The CA certificate as PEM text, instead of a file.")
    cert_pem: str = Field("", description="The client certificate as PEM text, instead of a file.")
    key_pem: SecretStr = Field(SecretStr(""), description="The private key as PEM text, instead of a file.")
    sasl_mechanism: (
        Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"] | None
    ) = Field(None, description="The SASL authentication mechanism.")
    sasl_username: str = Field("", description="The username, OAuth client id or AWS access key id.")
    sasl_password: SecretStr = Field(
        SecretStr(""), description="The password, OAuth client secret or AWS secret access key."
    )
    oauth_token_url: str = Field("", description="For `OAUTHBEARER`: the token endpoint.")
    oauth_scope: str = Field("", description="For `OAUTHBEARER`: the scope to request.")
    oauth_extensions: CommaSeparated[
        Annotated[str, _require_match(r"(?!auth=)[A-Za-z]+=[ -~]+", "each extension must be name=value")]
    ] = Field([], description="For `OAUTHBEARER`: SASL extensions, as `name=value`.")
    aws_region: Annotated[str, _require_match(r"[a-z0-9-]*", "must be a region, such as eu-west-1")] = Field(
        "", description="For `AWS_MSK_IAM`: the cluster's region."
    )
    topic_prefix: Annotated[
        str,
        _require_match(
            r"(?a)(?=.{1,40}$)(?!_)[\w-]+(?:\.[\w-]+)*",
            "must be up to 40 letters, digits, hyphens, underscores and inner dots",
        ),
    ] = Field(
        DEFAULT_TOPIC_PREFIX,
        description="The client id, and the first part of each topic and consumer group name.",
    )
    partitions: int = Field(
        4,
        ge=1,
        description="Partitions of the busiest new topics. Other topics get a half or a quarter as many.",
    )
    replication_factor: int | None = Field(
        None, ge=1, description="Replicas per new topic. Default: 3, or all brokers if fewer."
    )
    retention: Duration = Field(
        parse_duration("3d"), description="Retention of new topics. A longer consumer outage loses records."
    )
    instance_id: str | None = Field(
        None, description="A unique, stable id that lets a restarted replica rejoin without a rebalance."
    )

    def build_for_cluster(self, connection: Mapping[str, Any]) -> KafkaSettings:
        """Return the settings for another cluster, whose address and login are the fields in `connection`.

        The result has none of this cluster's credentials.
        """
        return KafkaSettings(**connection, topic_prefix=self.topic_prefix, instance_id=self.instance_id)

    def apply_prefix(self, name: str) -> str:
        """Return the broker's name for the topic or group `name`.

        The code and the database always use the default prefix. A name without that prefix is unchanged.
        """
        return _replace_prefix(name, DEFAULT_TOPIC_PREFIX, self.topic_prefix)

    def restore_default_prefix(self, name: str) -> str:
        """The inverse of `apply_prefix`."""
        return _replace_prefix(name, self.topic_prefix, DEFAULT_TOPIC_PREFIX)

    def list_errors(self, format_name: Callable[[str], str] = format_kafka_variable) -> list[str]:
        """Return the errors in the combination of settings. `format_name` formats a field's name for them."""
        return [*self._list_tls_errors(format_name), *self._list_login_errors(format_name)]

    def _list_tls_errors(self, format_name: Callable[[str], str]) -> list[str]:
        files = {"ca_file": self.ca_file, "cert_file": self.cert_file, "key_file": self.key_file}
        return _list_failed_checks(
            (
                self.tls or not (any(files.values()) or self.ca_pem or self.cert_pem),
                f"set {format_name('tls')}=true, or the certificates are ignored",
            ),
            (
                self.cert_file or not self.key_file,
                f"set {format_name('cert_file')} together with {format_name('key_file')}",
            ),
            (
                bool(self.cert_pem) == bool(self.key_pem),
                f"set {format_name('cert_pem')} and {format_name('key_pem')} together",
            ),
            (
                not (self.cert_file and self.cert_pem),
                f"set only one of {format_name('cert_file')} and {format_name('cert_pem')}",
            ),
            *(
                (path.is_file(), f"{format_name(name)}: there is no file {path}")
                for name, path in files.items()
                if path
            ),
        )

    def _list_login_errors(self, format_name: Callable[[str], str]) -> list[str]:
        mechanism, token_url = self.sasl_mechanism, self.oauth_token_url
        is_oauth, is_iam = mechanism == "OAUTHBEARER", mechanism == "AWS_MSK_IAM"
        credentials = [mechanism, self.sasl_username, self.sasl_password]
        uses_aws_credential_chain = is_iam and not any(credentials[1:])
        return _list_failed_checks(
            (
                all(credentials) or not any(credentials) or uses_aws_credential_chain,
                f"set {format_name('sasl_mechanism')}, {format_name('sasl_username')} and "
                f"{format_name('sasl_password')} together",
            ),
            (
                not is_oauth or (is_http_url(token_url) and "@" not in urlsplit(token_url).netloc),
                f"set {format_name('oauth_token_url')} to the token endpoint's URL, without credentials",
            ),
            (
                is_oauth or not (token_url or self.oauth_scope or self.oauth_extensions),
                f"set {format_name('sasl_mechanism')}=OAUTHBEARER, or the OAuth settings are ignored",
            ),
            (not is_iam or self.aws_region, f"set {format_name('aws_region')} to the MSK cluster's region"),
            (not is_iam or self.tls, f"set {format_name('tls')}=true: AWS_MSK_IAM requires TLS"),
        )

    def list_security_errors(self, format_name: Callable[[str], str] = format_kafka_variable) -> list[str]:
        """Return an error for each credential that would be sent unencrypted to a public host."""
        hosts = (server.rsplit(":", 1)[0].strip("[]") for server in self.bootstrap_servers)
        token_url = urlsplit(self.oauth_token_url if is_http_url(self.oauth_token_url) else "")
        secret_name = {"PLAIN": "password", "OAUTHBEARER": "token"}.get(self.sasl_mechanism or "")
        return _list_failed_checks(
            (
                not secret_name or self.tls or all(map(is_internal_host, hosts)),
                f"set {format_name('tls')}=true: the mechanism {self.sasl_mechanism} sends the "
                f"{secret_name} unencrypted",
            ),
            (
                token_url.scheme != "http" or is_internal_host(token_url.hostname or ""),
                f"start {format_name('oauth_token_url')} with https://: it receives the client secret",
            ),
        )


def _replace_prefix(name: str, old_prefix: str, new_prefix: str) -> str:
    return new_prefix + name.removeprefix(old_prefix) if name.startswith(f"{old_prefix}.") else name


class OutboundSettings(BaseModel, extra="forbid"):
    allow: CommaSeparated[IPvAnyNetwork] = Field(
        [], description="Private networks that providers, webhooks and fetches may connect to."
    )
    aws_role_tenants: CommaSeparated[str] = Field(
        [],
        description="Tenants whose `ses` providers may send with the host's AWS credentials (its IAM role).",
    )


class OidcSettings(BaseModel, extra="forbid", hide_input_in_errors=True):
    issuer: str = Field("", description="The issuer URL of the OpenID Connect provider for console sign-in.")
    client_id: str = Field("", description="The client id that is registered with the provider.")
    client_secret: SecretStr = Field(SecretStr(""), description="The client's secret.")
    scopes: CommaSeparated[str] = Field(
        [], description="Scopes besides `openid`. Default: `email`, and `profile` and `groups` if supported."
    )
    groups_claim: str = Field("groups", description="The claim that lists a person's groups.")

    @field_validator("issuer")
    @classmethod
    def _validate_issuer(cls, url: str) -> str:
        if url and (not is_http_url(url) or any(part in url for part in ("?", "#", "@", "/.well-known/"))):
            raise ValueError("must be the provider's issuer URL, such as https://accounts.example.com")
        return url


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="TOCSIN_", env_nested_delimiter="__", env_ignore_empty=True, hide_input_in_errors=True
    )

    env: Literal["production", "development"] = Field(
        "production",
        description="`development` enables the sandbox, test clock, loopback calls and `.test` emails.",
    )
    database_url: str = Field(
        "",
        repr=False,
        description="`postgresql://user:password@host/database`, and [parameters](postgresql.md#urls).",
    )
    database_password: SecretStr = Field(
        SecretStr(""), description="Replaces the URL's password, and needs no percent-encoding."
    )
    database_connections: int = Field(
        8, ge=2, description="The pool size of each service. Its health check opens one more connection."
    )
    role_passwords: dict[str, SecretStr] = Field(
        {}, description="`tocsin migrate` sets this password on that service's database role."
    )
    secret_key: SecretStr = Field(
        SecretStr(""), description="At least 32 random characters. It signs keys and encrypts stored secrets."
    )
    old_secret_keys: CommaSeparated[SecretStr] = Field(
        [], description="Previous secret keys, still accepted during a rotation."
    )
    public_url: str = Field("", description="The base URL for recipients' links and provider callbacks.")
    internal_url: str = Field(
        "", description="The base URL at which the admin service calls the API. Default: the public URL."
    )
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: Port = Field(8700, description="The API's port.")
    metrics_port: Port | None = Field(
        None, description="The port for Prometheus metrics, separate from the API."
    )
    senders_paused: bool = Field(
        False, description="Queue deliveries without calling providers, for example after a restore."
    )
    audit_retention: RetentionPeriod = Field(
        parse_duration("400d"),
        description="How long the audit log keeps an entry, whatever a tenant's `retention`.",
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="The minimum log level."
    )
    log_format: Literal["json", "text"] = Field("json", description="Use `text` in a terminal.")
    kafka: KafkaSettings = KafkaSettings()
    outbound: OutboundSettings = OutboundSettings()
    oidc: OidcSettings = OidcSettings()

    @field_validator("public_url", "internal_url")
    @classmethod
    def _validate_base_url(cls, url: str) -> str:
        if url and not is_http_url(url):
            raise ValueError("must be an absolute URL without spaces, such as https://notify.example.com")
        if any(character in url for character in "?#@"):
            raise ValueError("must not contain credentials, a query or a fragment")
        return url.rstrip("/")

    @field_validator("database_url")
    @classmethod
    def _validate_database_url(cls, url: str) -> str:
        if url:
            parse_database_url(url)
        return url

    @model_validator(mode="after")
    def _apply_database_password(self) -> Self:
        if self.database_url and (password := self.database_password.get_secret_value()):
            parts = urlsplit(self.database_url)
            credentials = f"{parts.username or ''}:{quote(password, safe='')}"
            netloc = f"{credentials}@{parts.netloc.rpartition('@')[2]}"
            self.database_url = parts._replace(netloc=netloc).geturl()
        return self

    @property
    def development(self) -> bool:
        return self.env == "development"

    @property
    def secret_keys(self) -> list[bytes]:
        """The current secret key, followed by the old ones."""
        return [key.get_secret_value().encode() for key in (self.secret_key, *self.old_secret_keys)]

    def list_connection_errors(self) -> list[str]:
        """Return the errors in the settings for PostgreSQL and Kafka."""
        return [
            *_list_failed_checks(
                (self.database_url, "set TOCSIN_DATABASE_URL to postgresql://user:password@host/database")
            ),
            *self.kafka.list_errors(),
            *([] if self.development else self.kafka.list_security_errors()),
        ]

    def list_errors(self) -> list[str]:
        """Return the configuration errors that prevent a service from starting."""
        missing = _list_failed_checks(
            (len(self.secret_keys[0]) >= 32, "set TOCSIN_SECRET_KEY to at least 32 random characters"),
            (self.public_url, "set TOCSIN_PUBLIC_URL: it is the base of unsubscribe links and callback URLs"),
            (
                bool(self.oidc.issuer) == bool(self.oidc.client_id) == bool(self.oidc.client_secret),
                "set TOCSIN_OIDC__ISSUER, TOCSIN_OIDC__CLIENT_ID and TOCSIN_OIDC__CLIENT_SECRET together",
            ),
        )
        security_errors = [] if self.development else self._list_security_errors()
        return [*self.list_connection_errors(), *missing, *security_errors]

    def _list_security_errors(self) -> list[str]:
        public_url, issuer, key = urlsplit(self.public_url), urlsplit(self.oidc.issuer), self.secret_keys[0]
        return _list_failed_checks(
            (
                len(key) < 32 or len(set(key)) >= 10,
                "TOCSIN_SECRET_KEY has too little entropy; generate one with `openssl rand -hex 32`",
            ),
            (
                public_url.scheme != "http" or is_internal_host(public_url.hostname or ""),
                "start TOCSIN_PUBLIC_URL with https://: its links contain tokens",
            ),
            (
                issuer.scheme != "http" or is_internal_host(issuer.hostname or ""),
                "start TOCSIN_OIDC__ISSUER with https://: it receives the client secret",
            ),
            *(
                (
                    not any(address in network for address in _METADATA_ADDRESSES),
                    f"narrow {network} in TOCSIN_OUTBOUND__ALLOW: it includes the cloud metadata address",
                )
                for network in self.outbound.allow
            ),
        )
