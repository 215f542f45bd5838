"""Runs container specifications as local processes, rewriting only their addresses and paths."""

import json
import re
import subprocess
import sys
from pathlib import Path

from tests.deploy.tools import find_program, list_dockerfile_arguments
from tocsin_local.ports import HOST, is_http_ok, is_listening
from tocsin_local.proxy import build_user_directive
from tocsin_local.supervisor import Program, Tier


class ContainerSimulator:
    def __init__(self, supervisor, addresses):
        self.supervisor = supervisor
        self.root = supervisor.data_directory.path / "root"
        self.addresses = dict(addresses)
        """The local address for each address in the deployment."""
        self.ports = {}

    def resolve_path(self, name):
        path = self.root / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def rewrite_locations(self, text):
        address_pattern = "|".join(map(re.escape, self.addresses))
        text = re.sub(
            rf"(?<![\w.-])(?:{address_pattern})(?!\d)", lambda match: self.addresses[match[0]], text
        )
        return re.sub(r"(?:^|(?<==))(?=/(?:etc/tocsin|secrets|tmp)\b)", str(self.root), text)

    def allocate_port(self, name, *hosts):
        """Allocate a port for the process `name`, and map each of `hosts` to that port.

        A host that several processes share stays mapped to the port of the first process.
        """
        self.ports[name] = self.supervisor.data_directory.allocate_port(name)
        for host in hosts:
            self.addresses.setdefault(f"{host}:8700", f"{HOST}:{self.ports[name]}")

    def _build_command(self, arguments, env):
        [entrypoint] = json.loads(list_dockerfile_arguments("ENTRYPOINT")[-1])
        image_env = dict(pair.split("=") for pair in list_dockerfile_arguments("ENV")[-1].split())
        assert image_env["TOCSIN_HOST"] == "0.0.0.0"
        variables = {name: self.rewrite_locations(value) for name, value in (image_env | env).items()}
        return [Path(sys.executable).with_name(entrypoint), *arguments], variables | {"TOCSIN_HOST": HOST}

    def run_command(self, arguments, env):
        command, env = self._build_command(arguments, env)
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    def start_service(self, name, arguments, env):
        command, env = self._build_command(arguments, env)
        port = self.ports[name]
        assert env["TOCSIN_METRICS_PORT"] == "9464"
        self.allocate_port(f"{name}-metrics")
        env |= {"TOCSIN_PORT": str(port), "TOCSIN_METRICS_PORT": str(self.ports[f"{name}-metrics"])}
        self.supervisor.start(
            Program(name, command, lambda: is_http_ok(port, "/readyz"), options={"env": env})
        )

    def start_proxy(self, command, nginx_config):
        port = self.ports["proxy"]
        self.addresses["0.0.0.0:8700"] = f"{HOST}:{port}"
        nginx_config = self.rewrite_locations(nginx_config)
        assert ":8700" not in nginx_config, "the proxy references a host that is not in the deployment"
        self.resolve_path("/etc/tocsin/nginx.conf").write_text(nginx_config)
        self.resolve_path("/tmp").mkdir()
        command = [
            find_program(command[0]),
            *map(self.rewrite_locations, command[1:]),
            "-g",
            build_user_directive(),
        ]
        self.supervisor.start(Program("proxy", command, lambda: is_listening(port), Tier.PROXY))
