"""Column constructors for SQLModel table declarations."""

from typing import Any

from sqlalchemy import ARRAY, BigInteger, LargeBinary, Text
from sqlalchemy.dialects.postgresql import JSONB
from sqlmodel import Field


def _build_column(column_type: Any, options: dict[str, Any]) -> Any:
    return Field(sa_type=column_type, **options)


def text_column(**options: Any) -> Any:
    """Return a text column with the C collation, which is fast and independent of locales and upgrades."""
    return _build_column(Text(collation="C"), options)


def primary_key_column() -> Any:
    return text_column(primary_key=True)


def text_array_column(**options: Any) -> Any:
    return _build_column(ARRAY(Text), options)


def bigint_column(**options: Any) -> Any:
    return _build_column(BigInteger, options)


def jsonb_column(**options: Any) -> Any:
    return _build_column(JSONB, options)


def bytea_column(**options: Any) -> Any:
    return _build_column(LargeBinary, options)
