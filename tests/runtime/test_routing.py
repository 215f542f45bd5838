import warnings

from fastapi import FastAPI
from httpx import ASGITransport, AsyncClient

from tocsin.models.base import Model
from tocsin_runtime.http.auth import AnonymousCaller
from tocsin_runtime.http.routing import create_service_router


async def test_lazily_built_body_model_emits_no_warning(stack):
    class TextBody(Model):
        text: str

    router = create_service_router("admin", "Notes")

    @router.put("/notes/{key}")
    async def put_note(caller: AnonymousCaller, key: str, body: TextBody) -> str:
        return body.text

    app = FastAPI(routes=router.routes)
    app.state.runtimes = stack.runtimes
    with warnings.catch_warnings(record=True, action="always") as caught:
        async with AsyncClient(transport=ASGITransport(app), base_url="http://tocsin.test") as http:
            assert (await http.put("/v1/notes/one", json={"text": "Hello"})).json() == "Hello"
        assert "TextBody" in app.openapi()["components"]["schemas"]
    assert [str(warning.message) for warning in caught if issubclass(warning.category, UserWarning)] == []
