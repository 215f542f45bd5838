import pytest
from babel.messages.pofile import read_po

from tocsin.models.page_texts import ENGLISH_TEXTS, PLACEHOLDER
from tocsin.models.settings import TenantSettings
from tocsin_runtime.translations import CATALOG_PATHS, parse_accept_language, select_translation


@pytest.mark.parametrize("language", ["de", "fr", "es", "pt", "ja", "ar"])
def test_catalog_translates_every_current_text_with_its_placeholders(language):
    with CATALOG_PATHS[language].open("rb") as file:
        messages = [message for message in read_po(file, abort_invalid=True) if message.id]
    assert {message.context: message.id for message in messages} == ENGLISH_TEXTS
    for message in messages:
        assert message.string
        assert sorted(PLACEHOLDER.findall(message.string)) == sorted(PLACEHOLDER.findall(message.id))


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("en;q=0.5, de-at, fr;q=0.8", ["de-AT", "fr", "en"]),
        ("*, de;q=0, es;q=x, <b>, ja;q=nan, pt", ["pt"]),
        ("", []),
    ],
)
def test_accept_language_is_sorted_by_weight_without_invalid_entries(header, expected):
    assert parse_accept_language(header) == expected


@pytest.mark.parametrize(
    ("locales", "expected"),
    [
        (["de-CH", "fr"], ("de", "ltr")),
        (["en-GB", "de"], ("en", "ltr")),
        (["fi", "pt-PT"], ("pt", "ltr")),
        (["ar-EG"], ("ar", "rtl")),
        (["he-IL"], ("he", "rtl")),
        (["qaa-QQ-12345"], ("qaa", "ltr")),
        (["xx", "zh-Hant"], ("en", "ltr")),
        ([], ("en", "ltr")),
    ],
)
def test_first_available_language_is_selected(locales, expected):
    translation = select_translation(locales, {"he": {"save": "שמירה"}, "qaa": {"save": "Private use"}})
    assert (translation.locale, translation.direction) == expected


def test_overrides_apply_within_their_language_and_closest_region_wins():
    overrides = {
        "en": {"title": "Alerts", "save": "Apply"},
        "pt-BR": {"title": "Avisos"},
        "pt-PT": {"title": "Alertas", "save": "Guardar"},
        "it": {"save": "Salva"},
    }

    def get_texts(locale):
        texts = select_translation([locale], overrides).texts
        return texts["title"], texts["save"]

    assert get_texts("en-US") == ("Alerts", "Apply")
    assert get_texts("pt-PT") == ("Alertas", "Guardar")
    assert get_texts("pt-BR")[0] == "Avisos"
    assert get_texts("it") == ("Alerts", "Salva")
    assert get_texts("de") == ("Benachrichtigungseinstellungen", "Einstellungen speichern")


def test_values_are_not_expanded_and_are_isolated_in_right_to_left_text():
    english, arabic = select_translation(["en"]), select_translation(["ar"])
    assert english.format_text("switch_label", topic="{channel}", channel="SMS") == "{channel} by SMS"
    assert english.format_text("recipient_note", addresses=["{1}", "b"]).endswith("for {1} and b.")
    assert "\u2068+44***123\u2069" in arabic.format_text("recipient_note", addresses=["+44***123"])


def test_stored_overrides_ignore_keys_of_newer_versions():
    settings = TenantSettings.from_stored({"page_texts": {"de": {"save": "OK", "added_later": "x"}}})
    assert settings.page_texts == {"de": {"save": "OK"}}
