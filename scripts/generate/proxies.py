"""nginx's configuration for Compose and for the chart."""

from tocsin_cli.routes import ROUTES
from tocsin_local.proxy import Upstream, build_nginx_config

_HEADER = "# Written by `make generate` from services/tocsin_cli/routes.py.\n"
_PORT = 8700
_DOCKER_DNS = "127.0.0.11"


def _upstreams(prefix: str) -> dict[str, Upstream]:
    routes = ROUTES | {"admin": (*ROUTES["admin"], "/")}
    return {name: Upstream(_PORT, paths, prefix + name) for name, paths in routes.items()}


def for_compose() -> str:
    """A container's address changes when it is replaced or scaled."""
    return _HEADER + build_nginx_config(f"0.0.0.0:{_PORT}", _upstreams(""), resolver=_DOCKER_DNS)


def for_helm() -> str:
    """A Service's address is stable. The chart puts its own name in place of the prefix."""
    return _HEADER + build_nginx_config(f"0.0.0.0:{_PORT}", _upstreams("RELEASE-"))
