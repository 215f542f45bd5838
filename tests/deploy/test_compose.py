import tomllib
from pathlib import Path

from ruamel.yaml import YAML

from tests.deploy.tools import CHART, ROOT, list_dockerfile_arguments, render_compose_services
from tocsin.models.base import CHANNELS


def test_each_channel_has_one_sender():
    commands = [
        item["command"] for name, item in render_compose_services().items() if name.startswith("sender-")
    ]
    channels = [channel for command in commands for channel in command[-1].split(",")]
    assert sorted([*channels, "in_app"]) == sorted(CHANNELS)


def test_long_running_services_have_health_checks():
    assert {name for name, item in render_compose_services().items() if "healthcheck" not in item} == {
        "secrets",
        "migrate",
    }


def test_observe_profile_mounts_existing_files_and_binds_to_loopback():
    services = render_compose_services("--profile=observe")
    assert services.keys() - render_compose_services().keys() == {"jaeger", "prometheus", "grafana"}
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert all(
            Path(item["source"]).is_file() for item in service.get("volumes", []) if item["type"] == "bind"
        )


def test_image_contains_package_sources_and_runs_as_non_root():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {path.split("/")[0] for path in [*wheel["packages"], project["project"]["readme"]]}
    copied = {
        source
        for line in list_dockerfile_arguments("COPY")
        if "--from" not in line
        for source in line.split()[:-1]
    }
    included = {
        line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")
    }
    assert needed <= copied == included
    values = YAML(typ="safe").load(CHART / "values.yaml")
    assert list_dockerfile_arguments("USER") == [
        "{runAsUser}:{runAsGroup}".format(**values["podSecurityContext"])
    ]
    assert YAML(typ="safe").load(CHART / "Chart.yaml")["appVersion"] == project["project"]["version"]
