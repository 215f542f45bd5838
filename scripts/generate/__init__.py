"""The files generated from the code. `make generate` writes them, and a test checks that they are current."""

import json
from collections.abc import Callable
from typing import Any

from scripts.generate import asyncapi, channels, configuration, proxies, typescript
from tocsin.schema import format_channel_stub, format_definition_schema
from tocsin_cli.routes import ROUTES
from tocsin_cli.server.runner import build_openapi_document


def _format_json(document: Any) -> str:
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"


FILES: dict[str, Callable[[], str]] = {
    "deploy/compose/nginx.conf": proxies.build_compose_config,
    "deploy/helm/files/nginx.conf": proxies.build_helm_config,
    "deploy/helm/files/routes.json": lambda: _format_json(ROUTES),
    "deploy/helm/values.schema.json": channels.build_helm_schema,
    "deploy/helm/values.yaml": channels.build_helm_values,
    "docker-compose.yml": channels.build_compose_file,
    "docs/asyncapi.json": lambda: _format_json(asyncapi.build_document()),
    "docs/configuration.md": configuration.build_page,
    "docs/openapi.json": lambda: _format_json(build_openapi_document()),
    "libs/tocsin/models/channel_types.pyi": format_channel_stub,
    "libs/tocsin/schema.json": format_definition_schema,
    "libs/typescript/src/generated/models.ts": typescript.build_models,
    "libs/typescript/src/generated/operations.ts": typescript.build_operations,
    "libs/typescript/src/generated/preference-texts.ts": typescript.build_preference_texts,
    "services/tocsin_admin/web/static/tocsin-inbox.js": typescript.build_inbox_script,
}
