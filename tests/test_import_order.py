"""The package's layers: each module imports only from its own layer and from earlier ones."""

import ast

from synthetic_data import ROOT

STANDALONE = "clip_model cocoa data din metrics prototypes"
LAYERS = [
    STANDALONE,
    "utils",
    "config cache",
    "inputs",
    "sources",
    "datasets",
    "encoders",
    "background_classes class_level",
    "interface learners runtime",
    "algorithms",
    "methods",
    "classifier",
    "experiments",
    "reporting",
    "cli",
    "__init__ __main__",
]
LAYER_INDEX = {name: index for index, layer in enumerate(LAYERS) for name in layer.split()}
PACKAGE_FILES = sorted((ROOT / "din_cocoa").rglob("*.py"))


def list_imports(file):
    """The dotted name of everything that the file imports, at any depth."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level or file.parent == ROOT, f"{file} has a relative import"
            yield from (f"{node.module or ''}.{alias.name}" for alias in node.names)


def get_component(file):
    return file.relative_to(ROOT / "din_cocoa").parts[0].removesuffix(".py")


def test_modules_import_only_from_earlier_layers():
    violations = [
        f"{file.relative_to(ROOT)} imports {name}"
        for file in PACKAGE_FILES
        for name in list_imports(file)
        if name.startswith("din_cocoa.")
        and LAYER_INDEX[name.split(".")[1]] > LAYER_INDEX[get_component(file)]
    ]
    assert violations == []


def test_standalone_modules_do_not_import_the_package():
    imports = [
        name for module in STANDALONE.split() for name in list_imports(ROOT / f"{module}.py")
    ]
    assert "torch" in imports and not any(name.startswith("din_cocoa") for name in imports)


def test_only_the_command_line_prints():
    components = {
        get_component(file)
        for file in PACKAGE_FILES
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "print"
    }
    assert components == {"cli"}
