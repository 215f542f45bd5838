"""The nginx reverse proxy that exposes all services on one address."""

import grp
import json
import os
import pwd
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template

from tocsin_local.cache import install_conda_package
from tocsin_local.ports import HOST, is_listening
from tocsin_local.supervisor import Program, Supervisor, Tier

_UNAVAILABLE_PROBLEM = {
    "type": "about:blank",
    "title": "Service Unavailable",
    "status": 503,
    "detail": "The service for this path is starting or restarting. Try again in a second.",
}

_MALFORMED_PROBLEM = {
    "type": "about:blank",
    "title": "Bad Request",
    "status": 400,
    "detail": "The URL or a header is over 8 KiB or malformed, as by a NUL byte or a stray percent sign.",
}

_CONFIG_TEMPLATE = Template("""\
daemon off;
$user
pid nginx.pid;
# URLs contain tokens, so disable the access log and the error levels that log requests.
error_log stderr emerg;
worker_rlimit_nofile 8192;
events { worker_connections 4096; }

http {
    access_log off;
    server_tokens off;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;

    # Disable buffering so that event streams are not delayed. The services enforce the body size limit.
    client_max_body_size 0;
    client_body_buffer_size 128k;
    proxy_request_buffering off;
    proxy_buffering off;
    proxy_buffer_size 16k;
    proxy_buffers 4 16k;
    proxy_read_timeout 1h;

    keepalive_requests 1000000;
    proxy_http_version 1.1;
    proxy_set_header Connection "";
    proxy_set_header Host $$http_host;
    proxy_set_header X-Forwarded-For $$remote_addr;
    proxy_set_header X-Forwarded-Proto $$scheme;

$upstreams

    server {
        listen $listen backlog=2048;
        error_page 502 504 =503 @unavailable;
        error_page 400 414 494 =400 /.malformed;

$locations

        types {}
        default_type application/problem+json;
        location = /.malformed {
            return 400 '$malformed';
        }
        location @unavailable {
            add_header Retry-After 1 always;
            return 503 '$unavailable';
        }
    }
}
""")

# keepalive_timeout is shorter than the services' idle timeout. Otherwise nginx could send a request on a
# connection that a service is closing.
_UPSTREAM_TEMPLATE = Template(
    "    upstream $name { $server; keepalive 256; keepalive_requests 1000000; keepalive_timeout 60s; }"
)


@dataclass(frozen=True)
class Upstream:
    port: int
    prefixes: Sequence[str]
    """A request is routed to the upstream with the longest matching prefix."""
    host: str = HOST


def find_nginx() -> Path:
    """Return the installed nginx, or download one."""
    return Path(shutil.which("nginx") or install_conda_package("nginx", "1") / "sbin/nginx")


def start_proxy(supervisor: Supervisor, port: int, upstreams: Mapping[str, Upstream]) -> None:
    proxy_directory = supervisor.data_directory.path / "proxy"
    proxy_directory.mkdir(mode=0o700, exist_ok=True)
    (proxy_directory / "nginx.conf").write_text(
        build_nginx_config(f"{HOST}:{port}", upstreams, user=build_user_directive())
    )
    supervisor.start(
        Program(
            "proxy",
            [find_nginx(), "-p", proxy_directory, "-c", "nginx.conf", "-e", "stderr"],
            is_ready=lambda: is_listening(port),
            tier=Tier.PROXY,
        )
    )


def build_nginx_config(
    listen: str, upstreams: Mapping[str, Upstream], *, user: str = "", resolver: str = ""
) -> str:
    """Return the contents of nginx.conf.

    With `resolver`, nginx re-resolves upstream host names periodically, and they need not exist at startup.
    """

    def format_server(name: str, upstream: Upstream) -> str:
        directive = f"server {upstream.host}:{upstream.port}"
        return (
            f"zone {name} 64k; resolver {resolver} valid=5s; {directive} resolve" if resolver else directive
        )

    return _CONFIG_TEMPLATE.substitute(
        user=user,
        listen=listen,
        malformed=json.dumps(_MALFORMED_PROBLEM),
        unavailable=json.dumps(_UNAVAILABLE_PROBLEM),
        upstreams="\n".join(
            _UPSTREAM_TEMPLATE.substitute(name=name, server=format_server(name, upstream))
            for name, upstream in upstreams.items()
        ),
        locations="\n".join(
            f"        location {prefix} {{ proxy_pass http://{name}; }}"
            for name, upstream in upstreams.items()
            for prefix in upstream.prefixes
        ),
    )


def build_user_directive() -> str:
    if os.geteuid() != 0:
        return ""
    # nginx's default group is set at compile time, and its name differs between systems.
    return f"user nobody {grp.getgrgid(pwd.getpwnam('nobody').pw_gid).gr_name};"
