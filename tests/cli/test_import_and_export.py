import csv
import io
from pathlib import Path

from tocsin_cli.csv_io import importer

SAMPLE = Path(__file__).parent / "samples/recipients.csv"
IMPORT = ("import", "recipients")


async def list_ids(api, path="/v1/recipients"):
    return [item["id"] for item in (await api.get(path, limit=1000))["items"]]


async def test_national_phone_numbers_use_tenant_region_and_rounded_number_is_rejected(run_cli, api):
    await api.patch("/v1/settings", {"phone_region": "GB"})
    Path("p.csv").write_text("id,phone\na,020 7946 0123\nb,+44 (0)20 7946 0123\nc,4.477E+11\n")

    result = await run_cli(*IMPORT, "p.csv", code=1)
    assert "p.csv:4: phone: a spreadsheet converted the value to the number 4.477E+11" in result.stderr
    phones = {recipient["id"]: recipient["phone"] for recipient in (await api.get("/v1/recipients"))["items"]}
    assert phones == {"a": "+442079460123", "b": "+442079460123"}


async def test_invalid_rows_are_reported_in_order_and_excluded_from_audience(run_cli, api):
    def format_row(n):
        address = "nobody" if n % 10 == 0 else f"p{n}@example.test"
        return f"p{n:04},{address},{'Mars/Base' if n % 15 == 0 else 'UTC'}\n"

    Path("p.csv").write_text("id,email,time_zone\n" + "".join(map(format_row, range(1100))))
    invalid_indexes = [n for n in range(1100) if n % 10 == 0 or n % 15 == 0]

    result = await run_cli(*IMPORT, "p.csv", "--audience", "spring", code=1)
    reported = [line.split(":") for line in result.stderr.splitlines() if line.startswith("p.csv:")]
    assert [int(line) for _, line, *_ in reported] == [n + 2 for n in invalid_indexes]
    assert [field.strip() for _, _, field, *_ in reported[1:3]] == ["email", "time_zone"]
    valid_ids = [f"p{n:04}" for n in range(1100) if n not in invalid_indexes]
    assert await list_ids(api) == await list_ids(api, "/v1/audiences/spring/members") == valid_ids
    assert result.stdout == f"Imported {len(valid_ids)} rows into the audience spring.\n"


async def test_empty_cell_preserves_value_and_last_duplicate_row_applies(run_cli, api, monkeypatch):
    monkeypatch.setattr(importer, "BATCH_ROWS", 2)
    await api.create_recipient("ana", name="Ana", attributes={"plan": "pro", "team": "red"})
    rows = "".join(f"ana,,,,take {n}\n" for n in range(8))
    await run_cli(*IMPORT, "-", input=f"id,name,email,plan,team\n{rows}")

    ana = await api.get("/v1/recipients/ana")
    assert (ana["name"], ana["email"]) == ("Ana", "ana@example.test")
    assert ana["attributes"] == {"plan": "pro", "team": "take 7"}


async def test_row_causing_request_level_error_is_isolated(run_cli, api):
    result = await run_cli(*IMPORT, "-", input='id,x:json\na,1\nb,"""\\u0000"""\nc,3\n', code=1)
    assert ":3: " in result.stderr and "NUL" in result.stderr
    assert await list_ids(api) == ["a", "c"]


async def test_export_escapes_formulas_and_imports_into_another_tenant(run_cli, api, stack):
    await run_cli(*IMPORT, SAMPLE, "--audience", "sample")
    await api.create_recipient(
        "-1", name="=HYPERLINK(1)", attributes={"seats": -2, "tags": ["@a"], "Vip": False}
    )

    await run_cli("export", "recipients", "-o", "all.csv")
    rows = {row["id"]: row for row in csv.DictReader(io.StringIO(Path("all.csv").read_text("utf-8-sig")))}
    assert (rows["'-1"]["name"], rows["'-1"]["phone"]) == ("'=HYPERLINK(1)", "'+442079460123")
    assert [rows[id]["marketing.email"] for id in ("ana", "007", "dev")] == ["true", "false", ""]

    other = await stack.create_tenant()
    await run_cli(*IMPORT, "all.csv", env={"TOCSIN_API_KEY": other.key})
    assert await other.get("/v1/recipients") == await api.get("/v1/recipients")
    assert (await other.get("/v1/recipients/ana/preferences"))["data"]["marketing"] == {"email": True}
    members = (await run_cli("export", "recipients", "--audience", "sample")).stdout
    assert [row["id"] for row in csv.DictReader(io.StringIO(members))] == ["007", "1042", "ana", "dev"]


async def test_failed_export_preserves_existing_file(run_cli):
    Path("all.csv").write_text("before")
    result = await run_cli("export", "recipients", "-o", "all.csv", "--audience", "nope", code=1)
    assert "there is no audience 'nope'" in result.stderr
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("all.csv", "before")]


async def test_dry_run_and_import_enforce_same_depth_limit(run_cli):
    rows = "".join(f'd{depth},"{'{""a"":' * depth}1{"}" * depth}"\n' for depth in (32, 33))
    for options in (), ("--dry-run",):
        result = await run_cli(*IMPORT, "-", *options, input="id,attributes\n" + rows, code=1)
        assert ":3: attributes: attributes may be nested 32 deep" in result.stderr
        assert "1 row rejected" in result.stderr


async def test_dry_run_prints_rows_without_importing(run_cli, api):
    result = await run_cli(*IMPORT, "-", "--dry-run", input="ID;Locale\na;de\nb;German\n", code=1)
    assert result.stdout == '{"id": "a", "locale": "de"}\n'
    assert ":3: locale: write a locale" in result.stderr
    assert await list_ids(api) == []
