"""The files of --class-names, --templates and --task-classes."""

from pathlib import Path

import pytest

from din_cocoa.config import TextFile
from din_cocoa.inputs.experiment_files import parse_class_names, parse_task_classes, parse_templates
from din_cocoa.utils.errors import InputError


def create_file(text):
    return TextFile(Path("file"), text)


@pytest.mark.parametrize("text", [
    '01,"wolf, grey"\n02,red fox\n03,unused\n',
    "directory;name\n1;wolf, grey\n2;red fox;\n;\n",
    "wolf, grey\t01\nred fox\t02",
    "01 wolf, grey\n02 red fox\n",
    "Species list\nid;latin;Common name;count\n01;C. lupus;wolf, grey;7\n02;V. vulpes;red fox;9",
])  # fmt: skip
def test_class_name_formats(text):
    expected = {"01": "wolf, grey", "02": "red fox"}
    assert parse_class_names(create_file(text), ["01", "02"]) == expected


@pytest.mark.parametrize("text, message", [
    ("wolf\nfox\n", "no row for any class"),
    ("01,wolf\n", "no name for 1 of the classes, such as '02'"),
    ("01,wolf, grey\n02,fox\n", "several columns of names"),
    ("01,crane\n02,Crane\n", "gives '01' and '02' one name"),
    ("01,wolf\n02,fox\n01,owl\n", "gives '01' two different names"),
])  # fmt: skip
def test_invalid_class_names_name_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        parse_class_names(create_file(text), ["01", "02"])


def test_templates_may_be_quoted():
    text = 'a {}, at night.\n\n  \'a {} at noon\',\n"a ""big"" {}";;\n'
    assert parse_templates(create_file(text)) == ("a {}, at night.", "a {} at noon", 'a "big" {}')


@pytest.mark.parametrize("line", ["a photo", "a {c}", "a {} {0}", "a {},the {}"])
def test_invalid_template_names_its_line(line):
    with pytest.raises(InputError, match="line 2: .* needs one {}"):
        parse_templates(create_file(f"a {{}}\n{line}"))


@pytest.mark.parametrize("text", [
    "Red Fox, owl\ndeer\n",
    "001.red_fox;OWL\n\ndeer;\n",
    "red_fox owl\ndeer",
    "n3\tn2\nn1",
])  # fmt: skip
def test_task_class_formats(text):
    spellings = ["n1", "n2", "n3"], ["deer", "owl", "001.Red_Fox"]
    assert parse_task_classes(create_file(text), *spellings) == [[2, 1], [0]]


@pytest.mark.parametrize("text, message", [
    ("owl,dear\n", "line 1: 'dear' is not a class"),
    ("owl\ndeer,owl\n", "line 2: 'owl' is also on line 1"),
    ("\n", "is empty"),
])  # fmt: skip
def test_invalid_task_classes_name_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        parse_task_classes(create_file(text), ["deer", "owl"])
