"""The texts of recipients' pages in a reader's language: the built-in catalogs and a tenant's overrides.

Each `LANGUAGE.po` is a Babel catalog, in which a message's context is its key in `ENGLISH_TEXTS`.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter
lazy import babel
lazy from babel.lists import format_list
lazy from babel.messages.pofile import read_po

from tocsin.models.base import Locale
from tocsin.models.page_texts import ENGLISH_TEXTS, PLACEHOLDER
from tocsin_runtime.definitions.locale_matching import rank_translations

CATALOG_PATHS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.po"))}

_MAX_ACCEPTED_LOCALES = 10
_LOCALE_ADAPTER = TypeAdapter(Locale)


@dataclass(frozen=True)
class Translation:
    locale: str
    texts: dict[str, str]

    @property
    def direction(self) -> Literal["ltr", "rtl"]:
        return "rtl" if _get_cldr_locale(self.locale).text_direction == "rtl" else "ltr"

    def format_text(self, key: str, **values: str | Sequence[str]) -> str:
        """Return the text `key` with its placeholders replaced by `values`. A sequence becomes a list."""
        formatted = {name: self._format_value(value) for name, value in values.items()}
        return PLACEHOLDER.sub(lambda match: formatted.get(match[1], match[0]), self.texts[key])

    def _format_value(self, value: str | Sequence[str]) -> str:
        items = [value] if isinstance(value, str) else [*value]
        if self.direction == "rtl":  # Otherwise the parts of an address or a Latin name are reordered.
            items = [f"\N{FIRST STRONG ISOLATE}{item}\N{POP DIRECTIONAL ISOLATE}" for item in items]
        return format_list(items, locale=_get_cldr_locale(self.locale))


@cache
def _get_cldr_locale(tag: str) -> babel.Locale:
    try:
        return babel.Locale.parse(tag, sep="-")
    except ValueError, babel.UnknownLocaleError:
        return _get_cldr_locale(tag.rpartition("-")[0] or "en")


@cache
def load_catalog(language: str) -> dict[str, str]:
    """Return the built-in texts of `language` by key. A text without a translation is in English."""
    if language not in CATALOG_PATHS:
        return ENGLISH_TEXTS
    with CATALOG_PATHS[language].open("rb") as file:
        translated = {message.context: str(message.string) for message in read_po(file)}
    return {key: translated.get(key) or text for key, text in ENGLISH_TEXTS.items()}


def parse_accept_language(header: str) -> list[str]:
    """Return the locales of an Accept-Language `header`, most preferred first. Skip invalid entries."""
    weights: dict[str, float] = {}
    for entry in header.split(",", _MAX_ACCEPTED_LOCALES)[:_MAX_ACCEPTED_LOCALES]:
        tag, _, weight = entry.replace(" ", "").partition(";q=")
        with suppress(ValueError):
            weights.setdefault(_LOCALE_ADAPTER.validate_python(tag), float(weight or 1))
    return sorted((tag for tag in weights if weights[tag] > 0), key=lambda tag: -weights[tag])


def select_locale(desired_locales: Iterable[str], available: tuple[str, ...], default: str) -> str:
    """Return the first of `desired_locales` that `available` or `default` suits, or else `default`."""
    candidates = (*available, default)
    return next((tag for tag in desired_locales if rank_translations(tag, candidates, default)), default)


def _get_language(tag: str) -> str:
    return tag.partition("-")[0]


def select_translation(
    desired_locales: Iterable[str], overrides: Mapping[str, Mapping[str, str]] | None = None
) -> Translation:
    """Return the texts for the first of `desired_locales` that has a catalog or `overrides`, else English."""
    overrides = overrides or {}
    available = tuple(dict.fromkeys(["en", *CATALOG_PATHS, *overrides]))
    ranked = rank_translations(select_locale(desired_locales, available, "en"), available, "en")
    language = _get_language(ranked[0])
    texts = dict(load_catalog(language))
    if language not in CATALOG_PATHS:
        texts |= overrides.get("en", {})
    for tag in reversed(ranked):
        if _get_language(tag) == language:
            texts |= overrides.get(tag, {})
    return Translation(ranked[0], texts)
