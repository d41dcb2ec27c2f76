"""A digest of the code that determines a result, so that an edit invalidates finished runs.

It follows imports from the method's classes and from the runner, through this package and the
user's own files. Comments, layout, docstrings and the text of messages do not count.
"""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from din_cocoa.experiments import runner
from din_cocoa.utils import serialization

# The registries import every method and data set. The other modules only fetch, store or display,
# or they produce the split, which has its own digest.
EXCLUDED_MODULES = tuple(
    f"din_cocoa.{name}."
    for name in """methods datasets sources class_level cache config classifier reporting cli utils
    inputs.label_table inputs.image_directory inputs.class_names encoders.weights""".split()
)
MESSAGE_CALLS = ("logger.", "logging.", "warnings.warn(", "print(", "tqdm.write(")
LIBRARY_DIRECTORIES = {"site-packages", "dist-packages"}
loaded_sources: dict[str, tuple[ModuleSpec | None, bytes]] = {}  # by module name


def is_own_module(name: str, location: str | None) -> bool:
    """Whether it belongs to this package or to the user, and not to an installed library."""
    package = name.partition(".")[0]
    if package == "din_cocoa" or package in sys.stdlib_module_names or not location:
        return package == "din_cocoa"
    return LIBRARY_DIRECTORIES.isdisjoint(Path(location).parts)


def record_source(name: str) -> bytes | None:
    """A loaded module's source as first read, so that later edits to the file are ignored."""
    namespace = getattr(sys.modules.get(name), "__dict__", {})
    file, spec = namespace.get("__file__"), namespace.get("__spec__")
    if not str(file).endswith(".py") or not is_own_module(name, file):
        return None
    if name not in loaded_sources or loaded_sources[name][0] is not spec:  # or it was reloaded
        with suppress(OSError):
            loaded_sources[name] = spec, Path(str(file)).read_bytes()
    return loaded_sources[name][1] if name in loaded_sources else None


class MessageRemover(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        is_docstring = isinstance(node.value, ast.Constant)
        return None if is_docstring or ast.unparse(node).startswith(MESSAGE_CALLS) else node

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        return ast.Raise(node.exc.func if isinstance(node.exc, ast.Call) else node.exc)

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return ast.Assert(node.test)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if ast.unparse(node.value) == "Annotated" and isinstance(node.slice, ast.Tuple):
            return node.slice.elts[0]  # without a flag's help text
        return self.generic_visit(node)


def list_read_variables(nodes: Iterable[ast.AST]) -> set[str]:
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}


@cache
def analyze_source(source: bytes) -> tuple[str, list[str]]:
    """The code without its messages or the strings that only they read, and its imports."""
    tree = ast.parse(source)
    original_nodes = list(ast.walk(tree))
    imports = list_imports(original_nodes)
    nodes = list(ast.walk(MessageRemover().visit(tree)))
    message_variables = list_read_variables(original_nodes) - list_read_variables(nodes)
    for node in nodes:
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "") in message_variables:
            is_text = ast.unparse(node.value).endswith(("'", '"'))
            node.value = ast.Constant("") if is_text else node.value
    return ast.unparse(tree), imports


def list_imports(nodes: Iterable[ast.AST]) -> list[str]:
    """The dotted names that the code may import, at any depth. Relative ones start with a dot."""
    names = []
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = "." * node.level + (f"{node.module}." if node.module else "")
            names += [prefix + alias.name for alias in node.names]
        elif isinstance(node, ast.Call) and "import_module" in vars(node.func).values():
            names += [str(a.value) for a in node.args[:1] if isinstance(a, ast.Constant)]
    return names


def find_dependencies(module: ModuleType, imports: list[str]) -> Iterator[str]:
    """Module names, with their parent packages. A user's lazily imported files are loaded now."""
    for name in imports:
        with suppress(ImportError, ValueError):  # an optional library, or not a module
            parts = importlib.util.resolve_name(name, module.__package__).split(".")
            if parts[0] not in sys.modules:
                spec = importlib.util.find_spec(parts[0])
                directories = (spec and spec.submodule_search_locations) or [""]
                if not spec or not is_own_module(parts[0], spec.origin or next(iter(directories))):
                    continue
            for count in range(1, len(parts) + 1):
                parent = ".".join(parts[:count])
                if f"{parent}.".startswith(EXCLUDED_MODULES):
                    break
                imported = importlib.import_module(parent)
                yield parent
                if not is_own_module(parent, next(iter(getattr(imported, "__path__", [])), None)):
                    break
    if not hasattr(module, "__path__"):  # a package's attributes depend on what else is loaded
        yield from (v.__name__ for v in vars(module).values() if isinstance(v, ModuleType))


def compute_code_digest(module_names: Iterable[str]) -> str:
    """The digest of these loaded modules, and of the own modules that they import."""
    pending = list(module_names)
    code: dict[str, str] = {}
    while pending:
        name = pending.pop()
        if name not in code and (source := record_source(name)) is not None:
            code[name], imports = analyze_source(source)
            pending += [
                dependency
                for dependency in list(find_dependencies(sys.modules[name], imports))
                if dependency != "din_cocoa" and not f"{dependency}.".startswith(EXCLUDED_MODULES)
            ]
    return serialization.compute_digest(sorted(code.values()))[:8]


def compute_fingerprint(method: type) -> str:
    """The runner's digest, then that of the method with its base classes and its settings."""
    classes = [*method.__mro__, type(getattr(method, "fast", None))]
    method_digest = compute_code_digest(base.__module__ for base in classes)
    return f"{compute_code_digest([runner.__name__])}-{method_digest}"


for loaded_name in list(sys.modules):  # the methods' modules were imported just before this one
    record_source(loaded_name)
