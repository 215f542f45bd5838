"""The header detection and row parsing of the recipient import."""

import csv
import io

import pytest

from tests.fuzz.generators import check_input, generate_repetitive_texts, generate_texts, iter_generators
from tocsin_cli.csv_io.reader import SEPARATORS, CsvFileError, CsvReader, RejectedRow, validate_row

HEADERS = [
    *("name", "E-mail", "user id", "attributes", "attributes.", "a:number", "b:json", "c:boolean", ":text"),
    *("marketing", "marketing.sms", "consent_at", "time zone", "locale", "", " ", "İ", '"', "\0"),
]
CELLS = [
    *",;\t|\"'=\n\r .-:a1²\0\udc80",
    *(
        '","',
        "id",
        "{",
        "[",
        "{}",
        "1e999",
        "9" * 30,
        "yes",
        "2026-01-01",
        "31/12/9999",
        " 23:59",
        "+99",
        "Z",
    ),
]


def read_rows(text):
    return [validate_row(row) for row in CsvReader(io.StringIO(text, newline="")).iter_rows()]


def test_any_file_is_read_or_rejected():
    for generator, body in zip(iter_generators(300), generate_texts(CELLS, 300, 30), strict=True):
        header = generator.sample(["id", *generator.sample(HEADERS, 3)], 4)
        with check_input(text := f"{generator.choice(SEPARATORS).join(header)}\n{body}", CsvFileError):
            line_numbers = [row.line for row in read_rows(text)]
            assert line_numbers == sorted(set(line_numbers))


@pytest.mark.parametrize("header", ["consent_at", "a:number", "b:json", "time_zone"])
def test_any_cell_is_parsed_or_rejects_only_its_row(header):
    file = io.StringIO(newline="")
    cells = list(generate_texts(CELLS, 200, 4))
    csv.writer(file).writerows([["id", header], *(["ana", cell] for cell in cells)])
    with check_input(header):
        assert len(list(CsvReader(io.StringIO(file.getvalue(), newline="")).iter_rows())) == len(cells)


def test_long_repetitive_file_is_read_or_rejected():
    for text in generate_repetitive_texts(CELLS, 3, 30_000):
        with check_input(text, CsvFileError):
            read_rows(f"id,name\n{text}")


def test_lines_that_each_reopen_a_quote_are_read_in_linear_time():
    with check_input(line := 'a","b\n'):
        rows = read_rows(f"id,name\n{line * 30_000}ana,Ana\n")
    assert [type(row) for row in rows[:-1]] == [RejectedRow] * 30_000
    assert rows[-1].recipient == {"id": "ana", "name": "Ana"}


@pytest.mark.parametrize(
    "header", [",".join(map(str, range(20_000))), "," * 20_000], ids=["named", "unnamed"]
)
def test_short_rows_under_wide_header_are_read_in_linear_time(header):
    with check_input(header):
        assert len(read_rows(f"id,{header}\n" + "ana\n" * 20_000)) == 20_000
