"""The decoders of source records, and the packing of outbox rows."""

import base64
import io
import json

import fastavro
import pytest
from google.protobuf import struct_pb2, type_pb2

from tests.fuzz.generators import check_input, iter_generators, mutate_bytes, mutate_json
from tocsin_ingestion.sources.formats.avro import AvroDecoder
from tocsin_ingestion.sources.formats.base import DecodeError, SchemaDocument
from tocsin_ingestion.sources.formats.connect_json import unwrap_payload
from tocsin_ingestion.sources.formats.logical_types import CONNECT_DECIMAL, VARIABLE_SCALE_DECIMAL
from tocsin_ingestion.sources.formats.protobuf import ProtobufDecoder
from tocsin_runtime.bus import BusRecord
from tocsin_runtime.messaging.outbox import _pack_by_topic, _unpack_records

AVRO_FIELDS = {
    "text": ("string", "é"),
    "ratio": ("float", 3.4028234e38),
    "day": ({"type": "int", "logicalType": "date"}, 1),
    "at": ({"type": "long", "logicalType": "timestamp-micros"}, 1),
    "price": ({"type": "bytes", "logicalType": "decimal", "precision": 4, "scale": 2}, b"\x01"),
    "total": ({"type": "bytes", "logicalType": "big-decimal"}, b"\x02\x01\x02"),
    "period": ({"type": "fixed", "name": "Period", "size": 12, "logicalType": "duration"}, bytes(12)),
    "state": ({"type": "enum", "name": "State", "symbols": ["a", "b"]}, "b"),
    "nulls": ({"type": "array", "items": "null"}, [None]),
    "counts": ({"type": "map", "values": ["null", "long"]}, {"a": 1}),
    "parent": (["null", "Order"], None),
}
AVRO_SCHEMA = {
    "type": "record",
    "name": "Order",
    "fields": [{"name": name, "type": field_type} for name, (field_type, _) in AVRO_FIELDS.items()],
}
CONNECT_RECORD = {
    "schema": {
        "type": "struct",
        "fields": [
            {"field": "price", "type": "bytes", "name": CONNECT_DECIMAL, "parameters": {"scale": "2"}},
            {"field": "total", "type": "struct", "name": VARIABLE_SCALE_DECIMAL},
            {"field": "days", "type": "array", "items": {"type": "int32", "name": "date"}},
            {"field": "times", "type": "map", "values": {"type": "int64", "name": "timestamp-micros"}},
            {"field": "time", "type": "int64", "name": "time-micros"},
        ],
    },
    "payload": {
        "price": "AQ==",
        "total": {"value": "AQ==", "scale": 1},
        "days": [1],
        "times": [[1, 1]],
        "time": 1,
    },
}


def encode_avro_record():
    stream = io.BytesIO()
    fastavro.schemaless_writer(stream, AVRO_SCHEMA, {name: value for name, (_, value) in AVRO_FIELDS.items()})
    return stream.getvalue()


def build_avro_decoder(schema):
    return AvroDecoder([SchemaDocument("", json.dumps(schema))])


def build_protobuf_decoder(descriptor):
    return ProtobufDecoder([SchemaDocument("", base64.b64encode(descriptor).decode())])


def encode_protobuf_record(module):
    """Return the file's first message, after the message index 0."""
    if module is struct_pb2:
        return (
            b"\0"
            + struct_pb2.Struct(
                fields={"a": {"list_value": {"values": [{"number_value": 1}]}}}
            ).SerializeToString()
        )
    field = {"name": "a", "kind": "TYPE_BOOL", "options": [{"name": "b", "value": {"value": b"c"}}]}
    return b"\0" + type_pb2.Type(name="é", fields=[field], oneofs=["a"]).SerializeToString()


def check_mutated_records(decoder, record):
    assert json.loads(decoder.decode(record).json)
    for generator in iter_generators(1000):
        with check_input(payload := mutate_bytes(generator, record), DecodeError):
            json.loads(decoder.decode(payload).json)


def test_mutated_avro_record_is_decoded_or_rejected():
    check_mutated_records(build_avro_decoder(AVRO_SCHEMA), encode_avro_record())


def test_mutated_avro_schema_is_used_or_rejected():
    record = encode_avro_record()
    for generator in iter_generators(30):
        with check_input(schema := mutate_json(generator, AVRO_SCHEMA), DecodeError):
            json.loads(build_avro_decoder(schema).decode(record).json)


@pytest.mark.parametrize("module", [struct_pb2, type_pb2], ids=["struct", "type"])
def test_mutated_protobuf_record_or_schema_is_decoded_or_rejected(module):
    descriptor, record = module.DESCRIPTOR.serialized_pb, encode_protobuf_record(module)
    check_mutated_records(build_protobuf_decoder(descriptor), record)
    for generator in iter_generators(200):
        with check_input(mutated := mutate_bytes(generator, descriptor), DecodeError):
            json.loads(build_protobuf_decoder(mutated).decode(record).json)


def test_mutated_connect_record_is_decoded_or_rejected():
    assert json.loads(unwrap_payload(json.dumps(CONNECT_RECORD).encode()).json)["price"] == "0.01"
    for generator in iter_generators(500):
        record = json.dumps(mutate_json(generator, CONNECT_RECORD)).encode()
        for value in record, mutate_bytes(generator, record):
            with check_input(value, DecodeError):
                if decoded := unwrap_payload(value):
                    json.loads(decoded.json)


def test_outbox_row_round_trips_and_corrupt_row_raises_value_error():
    for generator in iter_generators(200):
        records = [
            BusRecord(
                f"tocsin.{generator.choice('ab')}",
                generator.choice([b"", "acme/é\u2028".encode()]),
                json.dumps({"text": "\r\n" * generator.choice([0, 1, 1, 1, 20_000])}).encode(),
            )
            for _ in range(generator.randint(1, 5))
        ]
        rows = list(_pack_by_topic(records))
        assert sum(len(chunk) for chunk, _ in rows) == len(records)
        for chunk, packed in rows:
            assert _unpack_records(packed) == chunk
            with check_input(corrupt := mutate_bytes(generator, packed), ValueError):
                _unpack_records(corrupt)
