"""Validation and normalization of email addresses, phone numbers and URLs."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import phonenumbers
from email_validator import EmailNotValidError, validate_email

from tocsin.models.base import FieldErrors, Json
from tocsin.models.channels import ADDRESS_FIELDS, CHANNEL_SPECS, AddressFormat
from tocsin.utils.urls import is_http_url

_PLAIN_MAILBOX = re.compile(r"[A-Za-z0-9_+-]+(?:\.[A-Za-z0-9_+-]+)*")


@lru_cache(32_768)
def _validate_email_cached(address: str, development: bool) -> str:
    try:
        return validate_email(address, check_deliverability=False, test_environment=development).normalized
    except EmailNotValidError as error:
        raise ValueError(f"not an email address: {error}") from None


def validate_phone_region(region: str | None, stored_region: str | None) -> FieldErrors:
    """Validate the setting `phone_region`. Its model cannot, because the client has no list of regions."""
    # Version 0.1.0 stored any two letters, and they must not block a change of another setting.
    if region in (None, stored_region) or region in phonenumbers.SUPPORTED_REGIONS:
        return {}
    return {
        "phone_region": [f"{region!r} is not a country with phone numbers; write a code such as GB or US"]
    }


@dataclass(frozen=True)
class AddressNormalizer:
    phone_region: str | None
    development: bool

    def normalize_email(self, address: str) -> str:
        address = address.strip()
        mailbox, _, domain = address.rpartition("@")
        # Validating a domain takes 100 microseconds and most rows of an import share a few domains,
        # so cache the result by domain.
        if len(mailbox) <= 64 and len(address) <= 200 and _PLAIN_MAILBOX.fullmatch(mailbox):
            return mailbox + _validate_email_cached(f"a@{domain}", self.development)[1:]
        return _validate_email_cached(address, self.development)

    def normalize_phone(self, number: str) -> str:
        """Return `number` in E.164 format. Only the provider can tell whether it is in service."""
        if re.search(r"[0-9][eE][+-]?[0-9]", number):
            raise ValueError("a spreadsheet has turned this number into scientific notation, and lost digits")
        if re.search(r"[^\W\d]", number.removeprefix("tel:")):
            raise ValueError("a phone number has no letters and no extension")
        try:
            parsed = phonenumbers.parse(number, self.phone_region)
        except phonenumbers.NumberParseException:
            hint = "" if self.phone_region else ", or set the tenant's phone_region"
            raise ValueError(f"not a phone number; write it as +442079460123{hint}") from None
        if parsed.country_code == 52 and re.fullmatch(r"1\d{10}", digits := str(parsed.national_number)):
            parsed.national_number = int(
                digits[1:]
            )  # WhatsApp still reports Mexico's obsolete mobile prefix.
        if phonenumbers.is_possible_number_with_reason(parsed) != phonenumbers.ValidationResult.IS_POSSIBLE:
            raise ValueError("not a phone number: it has too few or too many digits")
        return phonenumbers.format_number(parsed, phonenumbers.PhoneNumberFormat.E164)

    def normalize_url(self, url: str) -> str:
        """Check only the syntax of `url`. The SSRF guard checks its address at connection time."""
        url = url.strip()
        if not is_http_url(url) or not url.isprintable():
            raise ValueError("not an http or https URL")
        return url

    def normalize_id_or_url(self, address: str) -> str:
        is_id = re.fullmatch(r"\s*[#@]?[\w.-]+\s*", address)
        return address.strip() if is_id else self.normalize_url(address)

    def normalize_for_channel(self, channel: str, address: str) -> str:
        """Normalize `address` for `channel`. An address without a defined format is only stripped."""
        spec = CHANNEL_SPECS.get(channel)
        normalize = _NORMALIZERS.get(spec.address.format) if spec and spec.address else None
        return normalize(self, address) if normalize else address.strip()

    def normalize_profile(self, fields: Json) -> tuple[Json, FieldErrors]:
        """Return `fields` with normalized addresses, and the errors by field.

        A blank address becomes None.
        """
        normalized, errors = dict(fields), {}
        for name, address_field in ADDRESS_FIELDS.items():
            address = fields.get(name)
            if address is not None and (normalize := _NORMALIZERS.get(address_field.format)):
                try:
                    normalized[name] = normalize(self, address) if address.strip() else None
                except ValueError as error:
                    errors[name] = [str(error)]
        return normalized, errors


# The format "id" is opaque, so it has no normalizer.
_NORMALIZERS: dict[AddressFormat, Callable[[AddressNormalizer, str], str]] = {
    "email": AddressNormalizer.normalize_email,
    "phone": AddressNormalizer.normalize_phone,
    "url": AddressNormalizer.normalize_url,
    "id_or_url": AddressNormalizer.normalize_id_or_url,
}
