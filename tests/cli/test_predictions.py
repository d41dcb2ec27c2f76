import csv
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from classifier_fixtures import model_fixture, site_fixture  # noqa: F401
from synthetic_data import encode_image, write_files

from din_cocoa.cli import predictions


def test_the_csv_keeps_text_as_text(model, run_command, tmp_path, monkeypatch):
    names = "Red Fox\r\n\r\n @wolf, grey \r\nOWL\r\nowl\r\nÑandú\r\n"
    files = {
        "=1,2.png": encode_image("owl", "d"),
        "cut.png": b"",
        "a.MP4": b"",
        "classes.txt": names,
    }
    monkeypatch.chdir(write_files(tmp_path, files))
    flags = ("--classes", "classes.txt", "--csv", "out.csv", "--top", 4)
    code, _, err = run_command("predict", model, "=1,2.png", "cut.png", "a.MP4", *flags)
    header, row = csv.reader(Path("out.csv").read_text("utf-8").splitlines())
    assert (code, header[:4]) == (0, ["\ufeffpath", "class", "confidence", "class_2"])
    assert row[0] == "'=1,2.png" and set(row[1::2]) == {"owl", "red_fox", "'@wolf, grey", "Ñandú"}
    assert "left out cut.png" in err and "1 MP4" in err and "alone: @wolf, grey, Ñandú" in err


def test_the_csv_replaces_no_other_content(model, site, run_command, tmp_path):
    notes = write_files(tmp_path, {"notes.csv": "site,notes\n1,windy\n"}) / "notes.csv"
    for flag in ("--csv", "--events"):
        assert "did not write" in run_command("predict", model, site, flag, notes)[2]
    assert notes.read_text() == "site,notes\n1,windy\n"
    table = tmp_path / "out.csv"
    for _ in range(2):
        run_command("predict", model, site, "--csv", table)
    corrected = table.read_bytes().replace(b",owl,", b",hawk,")
    table.write_bytes(corrected)
    run_command("predict", model, site, "--csv", table)
    assert [file.read_bytes() for file in tmp_path.glob("out.earlier*")] == [corrected]
    assert table.read_bytes().startswith(b"path,")


def test_concurrent_writers_keep_both_tables(tmp_path, monkeypatch):
    barrier, back_up_table = threading.Barrier(2, timeout=0.3), predictions.back_up_table

    def back_up_and_wait(*arguments):  # without the lock, both would find no earlier table
        back_up_table(*arguments)
        with suppress(threading.BrokenBarrierError):
            barrier.wait()

    def write_table(name):
        predictions.write_csv(tmp_path / "out.csv", ["path", "class", "confidence"], [[1, name, 1]])

    monkeypatch.setattr(predictions, "back_up_table", back_up_and_wait)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write_table, ["elk", "owl"]))
    assert {x.read_text().split()[1] for x in tmp_path.glob("out*.csv")} == {"1,elk,1", "1,owl,1"}


def test_an_ascii_terminal_gets_every_line(model, run_command, tmp_path, monkeypatch):
    write_files(tmp_path, {"café.png": encode_image("owl", "d")})
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert run_command("predict", model, tmp_path / "café.png")[0] == 0
    assert rb"caf\xe9.png  owl" in terminal.buffer.getvalue()
