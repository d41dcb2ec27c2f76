"""Parsing, help and the reporting of errors."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pytest

from din_cocoa.cli import arguments
from din_cocoa.cli import main as cli
from din_cocoa.utils.errors import InputError


@pytest.mark.parametrize("argv, message", [
    ("domainet sketch", "choose from demo, domainnet"),
    ("predcit model photos --csv out.csv", "start with a command: learn, predict"),
    ("domainnet skech", "choose from sketch, clipart"),
    ("domainnet", "name the target"),
    ("demo --method dim", "choose from din, frozen"),
    ("demo --epoch 3", "--epochs"),
    ("demo --backbone RN5", "choose from RN50"),
    ("demo --batch-size 0", "not an integer from 1"),
    ("demo --lr nan", "not a number"),
    ("demo --variant s1", "not a setting of din"),
    ("demo --method din,cocoa", "unknown zsldg method 'din'"),
    ("demo --layout 2", "only to a directory of your own"),
    ("demo --templates absent.txt", "No such file"),
    ("demo --precision half", "invalid choice"),
    ("awa2", "contains only features"),
])  # fmt: skip
def test_invalid_arguments_get_one_line(argv, message, capsys):
    assert cli.main(argv.split()) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1) and message in err


def test_flags_and_positionals_may_be_intermixed():
    parsed = cli.parse_arguments("predict model a.jpg --top 2 b.jpg".split())
    assert (list(map(str, parsed.paths)), parsed.top) == (["a.jpg", "b.jpg"], 2)
    parsed = cli.parse_arguments("--compile no demo --seed 1,2 ink".split())
    assert (parsed.target, parsed.seed) == ("ink", [1, 2])
    assert arguments.create_runtime_config(parsed).compile is False


def test_help_lists_commands_and_groups_settings_by_method(capsys):
    with pytest.raises(SystemExit):
        cli.main([])
    sections = {text.split(":")[0]: text for text in capsys.readouterr().out.split("\n\n")}
    assert "learn" in sections["commands"] and "report" in sections["commands"]
    assert "--prompt-tokens" in sections["settings of din"]


def test_value_error_from_a_bug_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr("din_cocoa.experiments.planning.plan_runs", lambda arguments: int("bug"))
    with pytest.raises(ValueError, match="invalid literal"):
        cli.main(["demo"])


def test_field_of_any_type_becomes_a_flag_with_its_default():
    @dataclass(frozen=True)
    class CustomSettings:
        directory: Path = Path("here")
        fraction: Annotated[float | None, "50% of it", 0.5] = None

    parser = arguments.ArgumentParser()
    arguments.add_setting_flags(parser, [("custom", CustomSettings())])
    parsed = parser.parse_args(["--directory", "a,b", "--fraction", "2"])
    assert vars(parsed) == {"directory": [Path("a"), Path("b")], "fraction": [2.0]}
    assert "here (custom)" in parser.format_help() and "50% of it: None" in parser.format_help()
    with pytest.raises(InputError, match="not a number from 0.5"):
        parser.parse_args(["--fraction", "0.1"])
