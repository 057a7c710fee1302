"""`sql`, `result` and `sync`, in a project that has no model."""

import csv
import io
import json
import zipfile
from datetime import date, datetime

import pytest
from click.testing import CliRunner
from kit.tables import SALES
from python_calamine import CalamineWorkbook

import perdure
from perdure.cli import main
from perdure.project.sync import END

AWKWARD = """
    SELECT '=1+1' AS "=sum", '007' AS code, -3 AS n, 9007199254740993 AS big, NULL AS nothing,
           DATE '2024-01-02' AS day, TIMESTAMPTZ '2024-01-02 03:00+02' AS moment, [1, 2] AS list
"""


def command(*arguments, status=0, input=None):
    done = CliRunner().invoke(main, arguments, input, catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def objects(*arguments, **options):
    lines = command(*arguments, "--json", **options).stdout.splitlines()
    return [json.loads(line) for line in lines]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command("init", "--template", "analyst")
    (tmp_path / "data" / "sales.csv").write_text(SALES)
    return tmp_path


def test_a_query_needs_no_model_or_sync_and_its_result_is_found_from_a_subfolder(monkeypatch):
    query = "SELECT day, zip, price FROM sales LIMIT 1"
    assert objects("sql", "-", input=query) == [
        {"day": "2024-01-02", "zip": "01067", "price": 1234.5}
    ]
    monkeypatch.chdir("data")
    assert objects("sql", "--tables") == [{"table": "sales", "from": "data/sales.csv"}]
    (found,) = objects("result", "[r1]")
    assert (found["sql"], found["rows"]) == (query, [["2024-01-02", "01067", 1234.5]])
    assert query in command("result", "r1").stdout
    assert "no result" in command("result", "r1", "--user", "bo", status=1).stderr


def test_a_failed_query_exits_with_1_and_wrong_usage_with_2():
    failed = command("sql", "FROM sale", "--json", status=1)
    assert (failed.stdout, "Did you mean sales?" in failed.stderr) == ("", True)
    assert "QUERY or --tables" in command("sql", status=2).stderr
    assert ".csv or .xlsx" in command("result", "r1", "--export", "a.pdf", status=2).stderr


def test_settings_apply_and_a_cut_is_reported_apart_from_the_rows(project):
    (project / "perdure.toml").write_text('[sql]\nmax_rows = 1\n[sql.read.sales]\ntext = ["units"]')
    done = command("sql", "SELECT units FROM sales", "--json")
    assert json.loads(done.stdout) == {"units": "10"}
    assert "Raise max_rows" in done.stderr


def test_text_exported_as_csv_is_no_formula(project):
    command("sql", AWKWARD)
    command("result", "r1", "--export", "out.csv")
    header, row = csv.reader(io.StringIO((project / "out.csv").read_text("utf-8-sig")))
    assert header[0] == "'=sum"
    assert row[:5] == ["'=1+1", "007", "-3", "9007199254740993", ""]
    assert row[5:] == ["2024-01-02", "2024-01-02 01:00:00+00:00", "[1, 2]"]


def test_a_workbook_keeps_text_as_text_and_every_digit():
    command("sql", AWKWARD)
    command("result", "r1", "--export", "out.xlsx")
    with CalamineWorkbook.from_path("out.xlsx") as book:
        _, row = book.get_sheet_by_index(0).to_python()
    assert row[:5] == ["=1+1", "007", -3, "9007199254740993", ""]
    assert row[5:] == [date(2024, 1, 2), datetime.fromisoformat("2024-01-02 01:00"), "[1, 2]"]
    with zipfile.ZipFile("out.xlsx") as archive:
        assert b"<f>" not in archive.read("xl/worksheets/sheet1.xml")


def test_a_dataframe_has_every_row_though_the_terminal_shows_some(store):
    assert (
        "first 200 rows" in command("sql", "SELECT range AS n, '007' AS id FROM range(300)").stderr
    )
    with perdure.open(store) as opened:
        frame = opened.result("r1").to_dataframe()
    assert frame.to_dict("list") == {"n": list(range(300)), "id": ["007"] * 300}


def test_sync_rewrites_its_own_text_and_leaves_notes_alone(project):
    page, data = project / "context" / "tables" / "sales.md", project / "data" / "sales.csv"
    page.parent.mkdir(parents=True)
    page.write_bytes(b"Prices are net.")
    (own := page.with_name("glossary.md")).write_text("A unit is a box.\n")
    assert [item["status"] for item in objects("sync")] == ["written"]
    assert "| zip | VARCHAR | 01067; 80331; 10115 |" in page.read_text()
    page.write_bytes(page.read_bytes() + b"Ask Ann.\n")
    assert [item["status"] for item in objects("sync")] == ["unchanged"]

    data.write_text(f"remark,n\n{END},1\n")
    command("sync")
    assert "zip" not in page.read_text()
    assert page.read_text().count(END) == 1

    data.unlink()
    assert [item["status"] for item in objects("sync")] == ["removed"]
    assert [line for line in page.read_text().split("\n") if line] == [
        "Prices are net.",
        "Ask Ann.",
    ]
    assert own.read_text() == "A unit is a box.\n"


def test_sync_reports_a_bad_file_and_describes_the_rest(project):
    (project / "data" / "costs.xlsx").write_text("junk")
    assert "costs.xlsx is damaged" in command("sync", status=1).stderr
    assert [path.name for path in (project / "context" / "tables").iterdir()] == ["sales.md"]
