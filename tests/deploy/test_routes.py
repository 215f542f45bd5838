"""Checks the route table against the services' routes. tests/api checks the files generated from it."""

from tests.deploy.tools import render_chart
from tocsin_cli.routes import ROUTES
from tocsin_cli.server.runner import load_services

PATHS = {
    route.path: service.name
    for service in load_services()
    for router in service.routers
    for route in router.routes
}


def is_under(path, prefix):
    return f"{path}/".startswith(f"{prefix.rstrip('/')}/")


def test_route_table_matches_service_routes():
    table = {prefix: name for name, prefixes in ROUTES.items() for prefix in prefixes}
    assert len(table) == sum(map(len, ROUTES.values()))
    expected = {
        ("/".join(path.split("/")[: 3 if path.startswith("/v1/") else 2]), name)
        for path, name in PATHS.items()
        if path != "/"
    }
    assert expected == table.items()


def test_ingress_routes_each_path_to_its_service():
    objects = render_chart({"ingress": {"enabled": True}, "publicUrl": "https://notify.example.com"})
    [rule] = objects["Ingress"]["tocsin"]["spec"]["rules"]
    assert rule["host"] == "notify.example.com"
    for path, service in (PATHS | {"/openapi.json": "admin", "/docs": "admin"}).items():
        first_match = next(entry for entry in rule["http"]["paths"] if is_under(path, entry["path"]))
        assert first_match["backend"]["service"]["name"] == f"tocsin-{service}"
        assert f"tocsin-{service}" in objects["Service"]
