"""Seeded input generators. FUZZ_SCALE multiplies the number of inputs, and FUZZ_SEED selects other ones."""

import os
import random
import signal
from contextlib import contextmanager

import pytest

_SCALE = int(os.environ.get("FUZZ_SCALE", "1"))
_SEED = int(os.environ.get("FUZZ_SEED", "0"))
_CPU_TIMEOUT_SECONDS = 5
_BOUNDARY_BYTES = (
    b"\0",
    b"\x01",
    b"\x7f",
    b"\x80",
    b"\xff",
    b"\n",
    b"\xff" * 9 + b"\x01",
    b"\xfe\xff\xff\x0f",
)
_JSON_VALUES = (
    *(
        None,
        True,
        0,
        -1,
        1.5,
        1e308,
        10**30,
        -(10**400),
        "",
        "a",
        "-1",
        "1e999",
        "NaN",
        "a\0b",
        "\ud800",
        "é" * 400,
    ),
    *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59Z", [], [None], [[]], ["a", 1], {}, {"a": None}),
)


def iter_generators(count):
    generator = random.Random(_SEED)
    for _ in range(count * _SCALE):
        yield generator


@contextmanager
def check_input(value, *allowed_errors):
    """Fail if the block raises any error but `allowed_errors`, or exceeds a timeout in CPU time."""

    def fail_on_timeout(*_):
        pytest.fail(f"exceeded {_CPU_TIMEOUT_SECONDS} s of CPU time for the input {value!r:.300}")

    previous_handler = signal.signal(signal.SIGVTALRM, fail_on_timeout)
    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_TIMEOUT_SECONDS)
    try:
        yield
    except allowed_errors:
        pass
    except Exception as error:
        error.add_note(f"input: {value!r:.2000}")
        raise
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)


def generate_texts(fragments, count, max_fragment_count=14):
    for generator in iter_generators(count):
        yield "".join(generator.choices(fragments, k=generator.randint(0, max_fragment_count)))


def generate_repetitive_texts(fragments, count, length=60_000):
    """Yield a prefix and many repetitions of a short text, on which a parser that rescans is quadratic."""
    for generator in iter_generators(count):
        unit = "".join(generator.choices(fragments, k=generator.randint(1, 3)))
        yield generator.choice(fragments) + unit * (length // len(unit))


def mutate_bytes(generator, data):
    for _ in range(generator.randint(1, 3)):
        start = generator.randint(0, len(data))
        end = start + generator.choice([0, 1, 1, 4, len(data)])
        insertions = b"", generator.randbytes(1), generator.choice(_BOUNDARY_BYTES), data[start:end] * 2
        data = data[:start] + generator.choice(insertions) + data[end:]
    return data


def mutate_json(generator, value):
    """Return a copy of `value` in which one nested value is replaced or removed."""
    if not (value and isinstance(value, dict | list)) or generator.random() < 0.1:
        return generator.choice(_JSON_VALUES)
    copy = value.copy()
    key = generator.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if generator.random() < 0.1:
        del copy[key]
    else:
        copy[key] = mutate_json(generator, copy[key])
    return copy
