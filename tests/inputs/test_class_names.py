from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic_data import write_files

from din_cocoa.inputs import class_names
from din_cocoa.utils.errors import InputError

KNOWN = ["camel", "1.06-Paca", "Grant's gazelle"]
THREE = ["camel", "Paca", "zebra"]


def read_list(directory, content, known):
    return class_names.read_class_list(write_files(directory, {"list": content}) / "list", known)


@pytest.mark.parametrize("text, expected", [
    ('"camel"\r\n"Paca"\r\n"zebra"\r\n', THREE),
    ("camel;\r\nPaca;\r\nzebra;\r\n;\r\n", THREE),
    ("camel,\rPaca,\rzebra", THREE),
    ("id,species\n1,camel\n2,Paca\n3,zebra\n", THREE),
    ("1\tcamel\n2\tPaca\n3\tzebra\n", THREE),
    ("sep=;\nClass;Notes\ncamel;big, slow\nPaca;\nzebra;rare\n", THREE),
    ("Species\ncamel\nPaca\nzebra\n", THREE),
    ("camel, Paca, zebra\n", THREE),
    ("0 camel\n1 Paca\n2 zebra\n", THREE),
    ("1) camel\n2) Paca\n3) zebra\n", THREE),
    ("0: camel\n1: Paca\n2: zebra\n", THREE),
    ("- camel\n- Paca\n- zebra\n", THREE),
    ("id,class,notes\n1,camel,rare;\n2,Paca,\n3,zebra,\n", THREE),
    ('class,notes\ncamel,"a; b; c"\nPaca,d; e\nzebra,f; g\n', THREE),
    ("Species list,\n,\nid,name\n1,camel\n2,Paca\n3,zebra\n", THREE),
    ("Survey 2026, north\nclass;count\ncamel;1\nPaca;2\nzebra;3\n", THREE),
    ("Species list\n\ncamel\nPaca\nzebra\n", THREE),
    ("Survey 2026\n\ncamel\nPaca\nzebra\n", THREE),
    ("Survey 2026,\n1,camel\n2,Paca\n3,zebra\n", THREE),
    ("1 cent\n2 cent\n", ["1 cent", "2 cent"]),
    ("wolf, grey\nfox, red\n", ["wolf, grey", "fox, red"]),
    ("Grant\u2019s gazelle\n\n ñandú \n", ["Grant\u2019s gazelle", "ñandú"]),
    ("id,class,notes\n", []),
    ("", []),
])  # fmt: skip
def test_class_lists(tmp_path, text, expected):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        for known in (KNOWN, []):
            assert read_list(tmp_path, text.encode(encoding), known) == expected


@pytest.mark.parametrize("content, message", [
    (b"lion,Panthera leo\nwolf,Canis lupus\n", "which column"),
    (b"PK\3\4\0\0", "not plain text"),
    (b'"lion\nwolf\n', "spans lines"),
])  # fmt: skip
def test_ambiguous_class_lists_are_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_list(tmp_path, content, KNOWN)


@given(st.lists(st.from_regex(r"[a-z]{2}[A-Zé][a-z]( [a-z]{3})?", fullmatch=True), min_size=1))
def test_one_name_per_line_is_read_as_written(tmp_path_factory, names):
    text = "\n".join(["axe", *names])
    assert read_list(tmp_path_factory.mktemp("list"), text, []) == ["axe", *names]


@pytest.mark.parametrize("known, names, expected", [
    (KNOWN, ["PACA", "Grant\u2019s_Gazelle"], KNOWN[1:]),
    (KNOWN, ["grants gazelle", "Zebra", "zebra"], [KNOWN[2], "Zebra", "Zebra"]),
    (["05 cent"], ["02 cent"], ["02 cent"]),
    (["05 cent"], ["005.Cent"], ["05 cent"]),
    (["01_cent", "02_cent"], ["cent"], ["cent"]),
    (["papa", "papá"], ["Papá"], ["papá"]),
    (["papa"], ["papá", "papa"], ["papá", "papa"]),
    (["A", "5", "type B"], ["A-", "-5", "type B-", "Type-B"], ["A-", "-5", "type B-", "type B"]),
])  # fmt: skip
def test_names_resolve_to_known_classes(known, names, expected):
    assert class_names.resolve_names(names, {name: name for name in known}) == expected


@pytest.mark.parametrize("names", [["01_cent", "02_cent", "cent"], ["A", "A+", "A-"]])
def test_different_names_stay_apart_in_any_order(names):
    for order in permutations(names):
        assert class_names.match_names([[name] for name in order])[0] == names


def test_names_that_one_list_distinguishes_stay_apart():
    groups = [["001.Sparrow", "002.Sparrow", "papa", "papá"], ["002.sparrow", "Papá"]]
    assert class_names.match_names(groups) == (groups[0], [[0, 1, 2, 3], [1, 3]])
