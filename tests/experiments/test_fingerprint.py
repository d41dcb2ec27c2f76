"""Which edits change a run's fingerprint."""

import importlib
import sys

import pytest
from synthetic_data import write_files

from din_cocoa import methods
from din_cocoa.experiments import fingerprint

HELPER = '''
"""A docstring."""
HINT = "reduce it"
PROMPT = "a photo"
def scale(x):
    if x < 0:
        raise ValueError(f"negative value: {HINT}")
    logger.info("scaling")
    return 2 * x, PROMPT
'''


@pytest.fixture
def load_method(tmp_path, monkeypatch):
    """Imports a user's method afresh, with `helper` as the source of every helper file."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload_modules():
        for name in [name for name in sys.modules if name.startswith("my_")]:
            del sys.modules[name]

    def write_and_import(statement, helper):
        unload_modules()
        names = ["my_losses.py", "my_package/losses.py", "my_package/sub/losses.py"]
        files = {
            "my_package/__init__.py": "",
            "my_package/method.py": f"{statement}\nclass M: pass",
        }
        write_files(tmp_path, files | dict.fromkeys(names, helper))
        importlib.invalidate_caches()
        return importlib.import_module("my_package.method").M

    yield write_and_import
    unload_modules()


@pytest.mark.parametrize("statement", [
    "from my_losses import scale",
    "from my_losses import PROMPT",
    "from my_losses import *",
    "import my_losses as losses",
    "from . import losses",
    "from .sub.losses import scale",
    "import my_package.sub.losses",
    "def train():\n    from my_losses import scale",
    "import importlib\nlosses = importlib.import_module('my_' + 'losses')",
])  # fmt: skip
def test_helper_edit_changes_the_fingerprint(load_method, statement):
    before = fingerprint.compute_fingerprint(load_method(statement, HELPER))
    after = fingerprint.compute_fingerprint(load_method(statement, HELPER.replace("2 *", "3 *")))
    assert before.split("-")[0] == after.split("-")[0] and before != after


@pytest.mark.parametrize("old, new, is_changed", [
    ("A docstring.", "Reworded.", False),
    ("negative value", "x is negative", False),
    ("reduce it", "increase it", False),
    ("scaling", "doubling", False),
    ("2 * x, PROMPT", "(2*x,\n  PROMPT)  # comment", False),
    ("a photo", "a sketch", True),
    ("x < 0", "x < 1", True),
])  # fmt: skip
def test_only_behaviour_counts(load_method, old, new, is_changed):
    methods = (load_method("import my_losses", text) for text in (HELPER, HELPER.replace(old, new)))
    before, after = map(fingerprint.compute_fingerprint, methods)
    assert (before != after) == is_changed


def test_edit_after_loading_is_ignored(load_method, tmp_path):
    method = load_method("import my_losses", HELPER)
    before = fingerprint.compute_fingerprint(method)
    write_files(tmp_path, {"my_losses.py": "x = 1", "my_package/method.py": "unfinished ("})
    assert fingerprint.compute_fingerprint(method) == before


@pytest.mark.parametrize("module, affected", [
    ("algorithms.din_adapter", {"din"}),
    ("algorithms.adaptation", {"din"}),
    ("algorithms.cocoa_adapter", {"cocoa"}),
    ("din", {"din", "cocoa"}),  # the runtime of every method subclasses din.Runtime
    ("metrics", {"din", "cocoa"}),
    ("encoders.cpu_kernels", {"din", "cocoa"}),
    ("datasets", set()),
    ("methods", set()),
    ("sources.pacs", set()),
    ("reporting.tables", set()),
    ("cli.main", set()),
    ("classifier.model_file", set()),
])  # fmt: skip
def test_package_edit_affects_only_its_methods(monkeypatch, module, affected):
    classes = {"din": methods.CONTINUAL["din"], "cocoa": methods.STAGED["cocoa"]}
    before = {name: fingerprint.compute_fingerprint(classes[name]) for name in classes}
    source = fingerprint.record_source(name := f"din_cocoa.{module}")
    edited = sys.modules[name].__spec__, source + b"\nx = 1"
    monkeypatch.setitem(fingerprint.loaded_sources, name, edited)
    assert {
        n for n in classes if fingerprint.compute_fingerprint(classes[n]) != before[n]
    } == affected
