"""Phone numbers that have two international forms. WhatsApp may report a form other than the stored one."""

import re

# In each pattern, the middle group is the digit that one form has and the other lacks.
_OPTIONAL_DIGITS = (
    (re.compile(r"(\+52)(1?)(\d{10})"), "1"),  # Mexico dropped this mobile prefix in 2019.
    (re.compile(r"(\+54)(9?)(\d{10})"), "9"),  # Argentina's mobile prefix.
    (re.compile(r"(\+55\d\d)(9?)([6-9]\d{7})"), "9"),  # Brazil's ninth digit. Landlines start with 2 to 5.
)


def list_phone_forms(address: str) -> tuple[str, ...]:
    """Return every form of an E.164 number, shortest first. For any other input, return only `address`."""
    if address.startswith("+5"):
        for pattern, digit in _OPTIONAL_DIGITS:
            if match := pattern.fullmatch(address):
                return match[1] + match[3], match[1] + digit + match[3]
    return (address,)
