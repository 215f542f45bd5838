"""Finds recipients by id, email address, phone number, name and workspace.

Every condition has an expression index on `recipients`, so profiles are stored once and need no extension.
The SQL functions `fold_text` and `build_name_terms` are defined in the migration that adds the indexes.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tocsin_policy.tables import EMAIL_KEY, ID_KEY, NAME_KEY, PHONE_KEY, WORKSPACE_KEY, SearchKey
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.validation.addresses import AddressNormalizer
from tocsin_runtime.validation.phone_forms import list_phone_forms

_MAX_CHARACTER = "\U0010ffff"
_MIN_PHONE_DIGITS = 4
_MAX_NATIONAL_DIGITS = 10
_MAX_SCANNED_MEMBERS = 1000
"""A workspace up to this size is scanned, because an index would mostly yield other workspaces' matches."""

_PHONE_PATTERN = re.compile(r"(tel:)?[\d\s()+./\-\u2010-\u2015]+")
_PASTED_EMAIL_PATTERN = re.compile(r"(?:<|mailto:)([^\s<>]+@[^\s<>]+)")
_INVISIBLE_PATTERN = re.compile(r"[\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069\ufeff]")
_SELECT_TERMS = """
SELECT fold_text($2), fold_text($3), tsvector_to_array(build_name_terms($1, translate($2, '''\u2019', '')))
"""


class RecipientFilter(NamedTuple):
    """Exact filters, with normalized values."""

    tenant: str
    email: str | None = None
    phone: str | None = None
    workspace: str | None = None


class _Lookup(NamedTuple):
    """One way for a recipient to match. `{}` in `condition` stands for each of `values`."""

    condition: str
    values: Sequence[Any]
    order: str = ""
    can_be_broad: bool = False
    """Whether its index can take long to yield the first match, because it collects all matches first."""


_SAMPLE = _Lookup("TRUE", [], "ORDER BY recipient LIMIT 1000")
"""A prefix that is common enough to be slow in the name index fills a page from these recipients."""


def _build_equality(key: SearchKey, value: Any, placeholder: str = "{}") -> _Lookup:
    return _Lookup(f"{key.predicate} AND {key.expression} = {placeholder}", [value])


def _build_prefix_lookup(key: SearchKey, prefix: str) -> _Lookup:
    """Return the lookup of the values that start with `prefix`. An equal value is first."""
    condition = f"{key.predicate} AND {key.expression} >= {{}} AND {key.expression} < {{}}"
    return _Lookup(condition, [prefix, prefix + _MAX_CHARACTER], f"ORDER BY {key.expression}, recipient")


def _list_exact_lookups(filters: RecipientFilter) -> list[_Lookup]:
    """Return the lookups of `filters`, the most selective first."""
    lookups = []
    if filters.email:
        lookups.append(_build_equality(EMAIL_KEY, filters.email, "fold_text({})"))
    if filters.phone:
        forms = [form[::-1] for form in list_phone_forms(filters.phone)]
        lookups.append(_build_equality(PHONE_KEY, forms, "ANY({})"))
    if filters.workspace:
        lookups.append(_build_equality(WORKSPACE_KEY, filters.workspace))
    return lookups


def list_phone_suffixes(normalizer: AddressNormalizer, text: str) -> list[str]:
    """Return the endings of the E.164 numbers that `text` can mean, the most specific first."""
    if not _PHONE_PATTERN.fullmatch(text):
        return []
    suffixes: list[str] = []
    with suppress(ValueError):
        suffixes += list_phone_forms(normalizer.normalize_phone(text))
    all_digits = re.sub(r"\D", "", text)
    if "+" not in text and all_digits.startswith("0") and len(all_digits) >= _MIN_PHONE_DIGITS:
        suffixes.append(all_digits)  # The last digits of a number can start with a zero.
    # Without its trunk prefix, a national number of any country is the end of the E.164 number.
    digits = all_digits.lstrip("0")
    if len(digits) >= _MIN_PHONE_DIGITS:
        suffixes += [f"+{digits}"] if "+" in text else [f"+{digits}", digits[-_MAX_NATIONAL_DIGITS:]]
    return [*dict.fromkeys(suffixes)]


def _iter_text_lookups(
    text: str, folded: str, email: str, terms: list[str], phones: list[str]
) -> Iterator[_Lookup]:
    """Yield the lookups of a search text in order of rank: complete values before prefixes."""
    yield _Lookup("recipient = {}", [text])
    yield _Lookup("recipient = {}", [folded])
    yield _build_equality(ID_KEY, folded)._replace(order="ORDER BY recipient")
    yield _build_equality(EMAIL_KEY, email)._replace(order="ORDER BY recipient")
    for suffix in phones:
        yield _build_prefix_lookup(PHONE_KEY, suffix[::-1])
    for modifier in ("", ":*") if terms and "@" not in text else ():
        query = " & ".join(f"'{term}'{modifier}" for term in terms)
        condition = f"{NAME_KEY.predicate} AND {NAME_KEY.expression} @@ {{}}::text::tsquery"
        yield _Lookup(condition, [query], can_be_broad=bool(modifier) and len(terms) == 1)
    if email:
        yield _build_prefix_lookup(EMAIL_KEY, email)
    yield _Lookup("recipient > {} AND recipient < {}", [text, text + _MAX_CHARACTER], "ORDER BY recipient")


async def _fetch_ids(
    db: Queries, tenant: str, index_lookup: _Lookup, filters: Sequence[_Lookup], limit: int, order: str = ""
) -> list[str]:
    """Return the ids that the index of `index_lookup` finds, and that also match `filters`.

    `OFFSET 0` keeps the planner from choosing another index, because it has no statistics for partial ones.
    """
    # The terms of a name contain the tenant, and a condition on the column would make the primary key usable.
    tenant_condition = "TRUE" if NAME_KEY.expression in index_lookup.condition else "tenant = $1"
    values = [value for lookup in (index_lookup, *filters) for value in lookup.values]
    sql = f"""
        SELECT recipient FROM (
            SELECT tenant, recipient, profile FROM recipients
            WHERE {tenant_condition} AND {index_lookup.condition} {index_lookup.order} OFFSET 0
        ) AS recipients
        WHERE {" AND ".join(["tenant = $1", *(lookup.condition for lookup in filters)])} {order} LIMIT $2"""
    placeholders = [f"${index + 3}" for index in range(len(values))]
    return [row[0] for row in await db.fetch(sql.format(*placeholders), tenant, limit, *values)]


async def find_ids_by_filter(db: Queries, filters: RecipientFilter, after: str, limit: int) -> list[str]:
    """Return the first `limit` ids above `after` that match `filters`."""
    first, *others = _list_exact_lookups(filters) or [_Lookup("TRUE", [])]
    if filters.phone and not filters.email:  # The index orders the ids of each form of the number separately.
        others.append(_Lookup("recipient > {}", [after]))
        return await _fetch_ids(db, filters.tenant, first, others, limit, "ORDER BY recipient")
    page = _Lookup(f"{first.condition} AND recipient > {{}}", [*first.values, after], "ORDER BY recipient")
    return await _fetch_ids(db, filters.tenant, page, others, limit)


async def find_ids_by_text(
    db: Queries, normalizer: AddressNormalizer, filters: RecipientFilter, text: str, limit: int
) -> list[str]:
    """Return the ids of the best `limit` matches of `text`. A larger `limit` only extends the result."""
    if not (text := _INVISIBLE_PATTERN.sub("", text).strip()):
        return []
    email = pasted[1] if (pasted := _PASTED_EMAIL_PATTERN.search(text)) else text
    with suppress(ValueError):
        email = normalizer.normalize_email(email)
    [(folded, email, terms)] = await db.fetch(_SELECT_TERMS, filters.tenant, text, email)
    exact = _list_exact_lookups(filters)
    is_selective = bool(exact) and (
        len(await find_ids_by_filter(db, filters, "", _MAX_SCANNED_MEMBERS + 1)) <= _MAX_SCANNED_MEMBERS
    )
    found: dict[str, None] = {}
    for lookup in _iter_text_lookups(text, folded, email, terms, list_phone_suffixes(normalizer, text)):
        if is_selective:
            ids = await _fetch_ids(db, filters.tenant, exact[0], [*exact[1:], lookup], limit, lookup.order)
        else:
            ids = []
            if lookup.can_be_broad:
                ids = await _fetch_ids(db, filters.tenant, _SAMPLE, [*exact, lookup], limit)
            if len(ids) < limit:
                ids += await _fetch_ids(db, filters.tenant, lookup, exact, limit)
        found |= dict.fromkeys(ids)
        if len(found) >= limit:
            break
    return [*found][:limit]
