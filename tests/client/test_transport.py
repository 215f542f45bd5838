"""Tests of the transports against a scripted local server that simulates dropped connections and proxies."""

import inspect
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from tests.support.stack import find_free_port
from tocsin import AsyncClient, Client, errors
from tocsin.client import calls
from tocsin.client.credentials import find_credentials

ACCEPTED = (202, {"trigger_id": "t1", "duplicate": False})
DROP = (None, None)


def build_problem(status, **fields):
    return status, {"title": "No", "status": status, "detail": "the cause", **fields}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(calls, "_INITIAL_RETRY_DELAY_SECONDS", 0.001)
    script = SimpleNamespace(responses=[], requests=[])

    class ScriptedHandler(BaseHTTPRequestHandler):
        def handle_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            script.requests.append(SimpleNamespace(path=self.path, body=json.loads(body or "null")))
            status, content = script.responses.pop(0)
            if status:
                self.send_response(status)
                self.end_headers()
                self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

        do_GET = do_POST = do_PUT = do_DELETE = handle_request

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        script.url = f"http://127.0.0.1:{http.server_port}"
        yield script
        http.shutdown()


async def resolve_result(result):
    if inspect.isasyncgen(result):
        return [item async for item in result]
    if inspect.isgenerator(result):
        return list(result)
    return await result if inspect.isawaitable(result) else result


@pytest.fixture(params=[Client, AsyncClient])
async def client(request, server):
    client = request.param(server.url, "key")
    yield client
    await resolve_result(client.close())


async def test_retries_reuse_idempotency_key_and_new_call_generates_one(client, server):
    server.responses += [DROP, (502, "<h1>Bad Gateway</h1>"), build_problem(503), ACCEPTED, ACCEPTED]
    assert (await resolve_result(client.trigger("note", to="ana"))).trigger_id == "t1"
    await resolve_result(client.trigger("note", to="ana"))
    *attempts, second = [request.body for request in server.requests]
    assert attempts == [attempts[0]] * 4
    assert second["idempotency_key"] != attempts[0]["idempotency_key"]


async def test_batch_retry_reuses_idempotency_keys(client, server):
    server.responses += [DROP, (202, {"items": [ACCEPTED[1], build_problem(404)[1]]})]
    triggers = ({"workflow": "note", "to": ["ana"], "idempotency_key": key} for key in ("mine", None))
    accepted, rejected = (await resolve_result(client.trigger_batch(triggers))).items
    assert (accepted.trigger_id, rejected.status) == ("t1", 404)
    first, second = ([t["idempotency_key"] for t in request.body["triggers"]] for request in server.requests)
    assert first == second and first[0] == "mine" and first[1]


async def test_exhausted_retries_expose_idempotency_key(client, server):
    server.responses += [DROP] * 5
    with pytest.raises(errors.Unreachable) as raised:
        await resolve_result(client.trigger("note", to="ana"))
    assert [request.body["idempotency_key"] for request in server.requests] == [
        raised.value.idempotency_key
    ] * 5


async def test_non_idempotent_call_is_retried_only_if_not_processed(client, server):
    server.responses += [build_problem(429), DROP]
    with pytest.raises(errors.Unreachable):
        await resolve_result(client.keys.create("acme", ["read"]))
    assert len(server.requests) == 2


async def test_conditional_delete_is_not_retried_after_a_lost_response(client, server):
    server.responses += [DROP, build_problem(412)]
    with pytest.raises(errors.Unreachable):
        await resolve_result(client.workflows.delete("note", if_match='"1"'))


async def test_retried_delete_ignores_not_found(client, server):
    server.responses += [DROP, build_problem(404), build_problem(404)]
    await resolve_result(client.workflows.delete("note"))
    with pytest.raises(errors.NotFound):
        await resolve_result(client.workflows.delete("note"))


@pytest.mark.parametrize(
    ("status", "error_class"),
    [(400, errors.Invalid), (401, errors.Unauthorized), (403, errors.Forbidden), (409, errors.Conflict)],
)
async def test_client_error_raises_matching_exception_without_retry(client, server, status, error_class):
    server.responses += [build_problem(status, errors={"data.title": ["required"]}, added_later=1)]
    with pytest.raises(error_class, match="the cause") as raised:
        await resolve_result(client.trigger("note", to="ana"))
    assert raised.value.errors == {"data.title": ["required"]}


async def test_list_follows_cursors_and_ignores_unknown_fields(client, server):
    def build_workflow(key):
        return {"key": key, "version": 1, "steps": [{"channel": "sms", "new": 1}], "new": {}}

    server.responses += [(200, {"items": [build_workflow("a")], "next": "c1", "total": 2})]
    server.responses += [
        (200, {"items": [], "next": "c2"}),
        (200, {"items": [build_workflow("b")], "next": None}),
    ]
    assert [saved.key for saved in await resolve_result(client.workflows.list())] == ["a", "b"]
    assert server.requests[2].path.endswith("cursor=c2")


async def test_html_response_raises_descriptive_error(client, server):
    server.responses += [(200, "<html>")]
    with pytest.raises(errors.UnexpectedAnswer, match="check the URL"):
        await resolve_result(client.workflows.get("note"))


async def test_id_cannot_address_another_resource(client, server):
    for id in ("", "..", "ana/preferences"):
        with pytest.raises(ValueError, match="cannot be an id"):
            await resolve_result(client.recipients.delete(id))
    server.responses += [(204, "")]
    await resolve_result(client.recipients.delete("a?b#c %é"))
    assert [request.path for request in server.requests] == ["/v1/recipients/a%3Fb%23c%20%25%C3%A9"]


def test_connection_error_includes_url():
    url = f"http://127.0.0.1:{find_free_port()}"
    with Client(url, "key", retries=0) as client, pytest.raises(errors.Unreachable, match=url):
        client.workflows.get("note")


def test_stored_keys_are_sent_only_to_stored_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("TOCSIN_URL", "TOCSIN_API_KEY", "TOCSIN_ADMIN_KEY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(errors.NotConfigured, match="tocsin up"):
        find_credentials()
    (tmp_path / ".tocsin").mkdir()
    saved = {"url": "http://127.0.0.1:8700", "api_key": "local", "admin_key": "root"}
    (tmp_path / ".tocsin/credentials.json").write_text(json.dumps(saved))
    assert vars(find_credentials()) == saved

    monkeypatch.setenv("TOCSIN_URL", "https://tocsin.example/")
    with pytest.raises(errors.NotConfigured, match="TOCSIN_API_KEY"):
        find_credentials()
    monkeypatch.setenv("TOCSIN_API_KEY", "remote\n")
    credentials = find_credentials()
    assert (credentials.url, credentials.get_key(admin=True)) == ("https://tocsin.example", "remote")
    assert "remote" not in repr(credentials)


def test_credentials_file_without_api_key_provides_url(tmp_path, monkeypatch):
    """`tocsin up` writes a credentials file without `api_key` after the tenant `default` is deleted."""
    monkeypatch.chdir(tmp_path)
    for name in ("TOCSIN_URL", "TOCSIN_ADMIN_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TOCSIN_API_KEY", "shop")
    (tmp_path / ".tocsin").mkdir()
    saved = {"url": "http://127.0.0.1:8700", "admin_key": "root"}
    (tmp_path / ".tocsin/credentials.json").write_text(json.dumps(saved))
    assert vars(find_credentials()) == saved | {"api_key": "shop"}


@pytest.mark.parametrize(
    ("code", "forbidden_prefixes"),
    [
        ("import tocsin", "pydantic httpx"),
        ("from tocsin import *", "tocsin_ fastapi sqlalchemy asyncpg aiokafka typer"),
        ("import tocsin_cli.main", "pydantic httpx fastapi sqlalchemy"),
    ],
)
def test_import_does_not_load_heavy_dependencies(code, forbidden_prefixes):
    program = f"{code}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert [name for name in loaded if name.startswith(tuple(forbidden_prefixes.split()))] == []
