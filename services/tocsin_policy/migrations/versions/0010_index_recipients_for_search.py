"""Index recipients by folded id, email address, phone number, name and workspace"""

from alembic import op

revision = "0010"
down_revision = "0009"

# `lower` depends on the database's locale, so letters outside ASCII are mapped explicitly: the Greek,
# Cyrillic and Armenian capitals, and the Latin letters that Unicode does not decompose.
_CAPITALS = "".join(
    chr(code)
    for first, last in ((0x391, 0x3A1), (0x3A3, 0x3A9), (0x400, 0x42F), (0x531, 0x556))
    for code in range(first, last + 1)
)
_CAPITALS += "ҐӘҒҚҢӨҰҮҺҲҶ"
_SOURCE_LETTERS = _CAPITALS + "ςØøŁłĐđÐðĦħıƏəÆŒÞẞ\u2019"
_FOLDED_LETTERS = "".join(map(str.lower, _CAPITALS)) + "\u03c3oollddddhhieeæœþß'"

# The result is truncated, so that it fits in an index entry even if normalization expands it.
_CREATE_FOLD_TEXT = f"""
CREATE FUNCTION fold_text(value text) RETURNS text IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN octet_length(value) = length(value) THEN lower(value COLLATE "C") ELSE left(
    replace(replace(replace(replace(translate(
        lower(regexp_replace(normalize(value, NFKD) COLLATE "C", '[\u0300-\u036f]', '', 'g')),
        '{_SOURCE_LETTERS}', $${_FOLDED_LETTERS}$$), 'ß', 'ss'), 'æ', 'ae'), 'œ', 'oe'), 'þ', 'th'),
    320) END
"""
# A term is the tenant, a slash and a word. O'Brien has the words o, brien and obrien.
_CREATE_BUILD_NAME_TERMS = """
CREATE FUNCTION build_name_terms(tenant text, name text) RETURNS tsvector IMMUTABLE PARALLEL SAFE
RETURN array_to_tsvector(string_to_array(regexp_replace(
    btrim(regexp_replace(
        CASE WHEN strpos(fold_text(name), '''') = 0 THEN fold_text(name)
             ELSE fold_text(name) || ' ' || replace(fold_text(name), '''', '') END,
        '[^a-z0-9\u00c0-\u1fff\u2070-\u2fff\u3004-\U0010ffff]+', ' ', 'g')),
    '[^ ]+', tenant || '/\\&', 'g'), ' '))
"""
_INDEXES = {
    "folded_id": "(tenant, fold_text(recipient), recipient) WHERE recipient <> fold_text(recipient)",
    "email": """(tenant, fold_text((profile ->> 'email') COLLATE "C"), recipient) WHERE profile ? 'email'""",
    "phone": """(tenant, reverse((profile ->> 'phone') COLLATE "C"), recipient) WHERE profile ? 'phone'""",
    "workspace": "(tenant, (profile ->> 'workspace'), recipient) WHERE profile ? 'workspace'",
    # Every search scans the pending list, and the insert that fills it has to merge it, so keep it short.
    "name": """USING gin (build_name_terms(tenant, profile ->> 'name'))
        WITH (gin_pending_list_limit = 256) WHERE profile ? 'name'""",
}


def upgrade() -> None:
    op.execute(_CREATE_FOLD_TEXT)
    op.execute(_CREATE_BUILD_NAME_TERMS)
    for name, definition in _INDEXES.items():
        op.execute(f"CREATE INDEX recipients_by_{name} ON recipients {definition}")
