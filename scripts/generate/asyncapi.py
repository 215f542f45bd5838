"""The AsyncAPI document of Tocsin's Kafka topics."""

from tocsin.models.base import Json
from tocsin_cli.server.runner import load_services
from tocsin_runtime.bus.kafka.asyncapi import build_asyncapi_document


def build_document() -> Json:
    return build_asyncapi_document(load_services())
