"""Fetches topic ids, which show whether a topic was recreated.

Topic ids require version 10 of the Metadata request, and aiokafka supports only versions up to 5.
"""

from collections.abc import Collection
from io import BytesIO
from typing import Any, NamedTuple

from aiokafka import AIOKafkaClient
from aiokafka.errors import UnknownTopicOrPartitionError, for_code
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.metadata import MetadataRequest_v4
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Schema

_STRING = CompactString("utf-8")
_ZERO_UUID = bytes(16)


class TopicMetadata(NamedTuple):
    topic_id: str | None
    """None before Kafka 2.8."""
    partition_count: int
    offline_partitions: frozenset[int] = frozenset()
    """The partitions without a leader."""


class _Uuid:
    @staticmethod
    def encode(value: bytes) -> bytes:
        return value

    @staticmethod
    def decode(data: BytesIO) -> bytes:
        return data.read(len(_ZERO_UUID))


def _define_array(**fields: Any) -> CompactArray:
    return CompactArray(*fields.items(), tagged_fields=())


class _MetadataResponseV10(Response):  # type: ignore[misc]
    API_KEY = 3
    API_VERSION = 10
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("brokers", _define_array(node_id=Int32, host=_STRING, port=Int32, rack=_STRING)),
        ("cluster_id", _STRING),
        ("controller_id", Int32),
        (
            "topics",
            _define_array(
                error_code=Int16,
                topic=_STRING,
                topic_id=_Uuid,
                is_internal=Boolean,
                partitions=_define_array(
                    error_code=Int16,
                    partition=Int32,
                    leader=Int32,
                    leader_epoch=Int32,
                    replicas=CompactArray(Int32),
                    isr=CompactArray(Int32),
                    offline_replicas=CompactArray(Int32),
                ),
                authorized_operations=Int32,
            ),
        ),
        ("cluster_authorized_operations", Int32),
        tagged_fields=(),
    )


class _MetadataRequestV10(RequestStruct):  # type: ignore[misc]
    API_KEY = 3
    API_VERSION = 10
    RESPONSE_TYPE = _MetadataResponseV10
    SCHEMA = Schema(
        ("topics", _define_array(topic_id=_Uuid, topic=_STRING)),
        ("allow_auto_topic_creation", Boolean),
        ("include_cluster_authorized_operations", Boolean),
        ("include_topic_authorized_operations", Boolean),
        tagged_fields=(),
    )


class _MetadataRequest(Request[MetadataRequest_v4 | _MetadataRequestV10]):  # type: ignore[misc]
    API_KEY = 3

    def __init__(self, topics: Collection[str]) -> None:
        self._topics = topics

    def build(self, request_struct_class: type[RequestStruct]) -> RequestStruct:
        if request_struct_class is MetadataRequest_v4:
            return MetadataRequest_v4(list(self._topics), False)
        return _MetadataRequestV10([(_ZERO_UUID, topic) for topic in self._topics], False, False, False)


async def fetch_topic_metadata(client: AIOKafkaClient, topics: Collection[str]) -> dict[str, TopicMetadata]:
    """Return the metadata of `topics`, omitting the topics that do not exist.

    Raise any other error that the broker reports for a topic, such as TopicAuthorizationFailedError.
    """
    response = await client.send(client.get_random_node(), _MetadataRequest(topics))
    metadata = {}
    for error_code, topic, *fields in response.topics:
        if error_code == UnknownTopicOrPartitionError.errno:
            continue
        if error_code:
            raise for_code(error_code)(topic)
        topic_id = fields.pop(0) if response.API_VERSION == 10 else _ZERO_UUID
        partitions = fields[1]
        metadata[topic] = TopicMetadata(
            None if topic_id == _ZERO_UUID else topic_id.hex(),
            len(partitions),
            frozenset(index for _, index, leader, *_ in partitions if leader < 0),
        )
    return metadata
