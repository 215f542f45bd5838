"""The base struct of events and their nested values, and its JSON encoding.

Events are msgspec structs because each message produces five events, and a Pydantic model costs four times as
much to construct, encode and decode. Types are validated on decoding, not on construction.
"""

from functools import cache
from typing import Any, Self, dataclass_transform

import msgspec
from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python


def _encode_model(value: object) -> Any:
    return to_jsonable_python(value, exclude_none=True, inf_nan_mode="null")


def _decode_model(model_class: type[BaseModel], value: object) -> BaseModel:
    try:
        return model_class.model_validate(value, extra="ignore")
    except ValidationError:  # Its message would include the input values.
        raise ValueError(f"Expected a valid {model_class.__name__}") from None


encode_json = msgspec.json.Encoder(enc_hook=_encode_model).encode
"""Encodes structs, API models and plain values as compact JSON."""


@cache
def _get_decoder(target_type: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(target_type, dec_hook=_decode_model)


def decode_json(raw: bytes, target_type: Any) -> Any:
    """Decode `raw` as a struct class or a tagged union of them. Raise ValueError if it is invalid."""
    try:
        return _get_decoder(target_type).decode(raw)
    except RecursionError:
        raise msgspec.DecodeError("JSON is nested too deeply") from None


class _KeywordOnlyMeta(msgspec.StructMeta):
    """Sets `kw_only` on every subclass, because msgspec does not inherit that option."""

    def __new__(cls, name: str, bases: tuple[type, ...], body: dict[str, Any], **options: Any) -> Any:
        return super().__new__(cls, name, bases, body, kw_only=True, **options)


@dataclass_transform(kw_only_default=True, field_specifiers=(msgspec.field,))
class EventStruct(msgspec.Struct, metaclass=_KeywordOnlyMeta, omit_defaults=True, gc=False):
    """Decoding ignores unknown fields, so that an old replica can read the events of a newer one."""

    def replace(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)

    def to_dict(self, *names: str) -> dict[str, Any]:
        """Return the fields `names` by attribute name, or all fields if `names` is empty."""
        return {name: getattr(self, name) for name in names or self.__struct_fields__}

    def to_json(self) -> bytes:
        return encode_json(self)

    def to_stored(self) -> Any:
        """Return the JSON-compatible value to store in a jsonb column."""
        return msgspec.json.decode(self.to_json())

    @classmethod
    def from_json(cls, raw: bytes) -> Self:
        """Raise ValueError if `raw` is not valid JSON for this class."""
        struct: Self = decode_json(raw, cls)
        return struct

    @classmethod
    def from_stored(cls, value: object) -> Self:
        return msgspec.convert(value, cls, dec_hook=_decode_model)
