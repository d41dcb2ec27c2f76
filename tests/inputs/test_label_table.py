"""Tables of paths and classes, as programs and spreadsheets write them."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic_data import write_files

from din_cocoa.inputs.label_table import LabelRow, read_label_table
from din_cocoa.utils.errors import InputError

CLEAN_TABLE = "path,class,domain\na/1.png,señor owl,x\na/2.png,-deer,y\n"


@pytest.fixture
def root(tmp_path):
    return write_files(tmp_path, {"a/1.png": "1", "a/2.png": "2"})


@pytest.mark.parametrize("content", [
    CLEAN_TABLE.encode(),
    CLEAN_TABLE.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
    CLEAN_TABLE.replace(",", "\t").encode("utf-16"),
    CLEAN_TABLE.replace("/", "\\").replace("-deer", "'-deer").encode("cp1252"),
    f"sep=,\nSurvey; 2020,,\n\n{CLEAN_TABLE},,\nTotal: 2\n{CLEAN_TABLE}".encode(),
    'Domain, Label ,File name,n\nx, "señor owl",./a/1.png,"1,2"\ny,-deer ,a/2.png'.encode(),
], ids=["clean", "semicolons", "utf-16", "windows", "title", "other columns"])  # fmt: skip
def test_saved_variants_give_the_same_rows(root, content):
    assert read_label_table(write_files(root, {"labels.csv": content}) / "labels.csv") == [
        LabelRow(root / "a/1.png", "señor owl", "x", ""),
        LabelRow(root / "a/2.png", "-deer", "y", ""),
    ]


def test_spellings_of_one_value_are_unified(root):
    write_files(
        root, {"t.csv": "path,class,domain\na/1.png,Red fox,art\na/2.png,red  fox.,ＡＲＴ\n"}
    )
    assert {row[1:3] for row in read_label_table(root / "t.csv")} == {("Red fox", "art")}


@pytest.mark.parametrize("table_name, working_directory", [("out/t.csv", "a"), ("b/t.csv", ".")])
def test_prediction_paths_start_where_predict_ran(root, monkeypatch, table_name, working_directory):
    write_files(root, {table_name: "path;class;confidence;class_2\na/1.png;owl;0,9;deer\n"})
    monkeypatch.chdir(root / working_directory)
    assert read_label_table(root / table_name) == [LabelRow(root / "a/1.png", "owl")]


def test_ambiguous_prediction_paths_are_refused(root, monkeypatch):
    write_files(root, {"b/a/1.png": "other", "b/t.csv": "path,class,confidence\na/1.png,owl,1\n"})
    monkeypatch.chdir(root)
    with pytest.raises(InputError, match="match different files"):
        read_label_table(root / "b/t.csv")


@pytest.mark.parametrize("content, message", [
    ("a/1.png,owl\n", "needs a header row"),
    ("path,class\n", "no row with both"),
    ("path,class,class\na,b,c\n", "more than one column named 'class'"),
    ("path,class\na/1.png,wolf, grey\n", "line 2: the cells do not match"),
    ('path,class\na/1.png,"owl\na/2.png,deer\n', "check the quotation marks"),
    ("path,class\na/1.png,owl\na/1.png,deer\n", "line 3: a/1.png has class 'deer'"),
    ("PK\0\0", "not plain text"),
])  # fmt: skip
def test_invalid_tables_name_the_cause(root, content, message):
    with pytest.raises(InputError, match=message):
        read_label_table(write_files(root, {"t.csv": content}) / "t.csv")


@given(st.lists(st.text('ab,;"é|', min_size=1), min_size=1), st.sampled_from(",;\t"))
def test_rows_written_by_the_csv_module_round_trip(tmp_path_factory, names, delimiter):
    root = tmp_path_factory.getbasetemp()
    rows = [(f"{index}.png", f"<{name}>") for index, name in enumerate(names)]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("path", "class"), *rows])
    table = write_files(root, {"round_trip.csv": text.getvalue()}) / "round_trip.csv"
    assert read_label_table(table) == [LabelRow(root / path, name) for path, name in rows]
