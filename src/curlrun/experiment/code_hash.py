"""The hash of the code that defines a run's components, which tells whether a stored result is still current."""

import ast
import dis
import inspect
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import xxhash

from curlrun.config.registry import find_component
from curlrun.config.schema import COMPONENT_SECTIONS, Config

# Users edit these packages in a checkout. The data fingerprint covers the built-in readers.
HASHED_CURLRUN_PACKAGES = ("curlrun.objectives.", "curlrun.encoders.")
UNKNOWN_CODE = "unknown"  # for a run that recorded no hash


class _ModuleSource(NamedTuple):
    spec: ModuleSpec | None
    text: str  # without comments and formatting
    imported_names: list[str]


_module_sources: dict[str, _ModuleSource] = {}


def hash_run_code(config: Config) -> str:
    """Return `hash_code` of the components that `config` names."""
    targets = {section: getattr(config, section).target for section in COMPONENT_SECTIONS}
    components = [find_component(target, section) for section, target in targets.items() if target != "auto"]
    # A target may be a name that another module imports, or an object that it creates.
    module_names = [match[1] for target in targets.values() if (match := re.match(r"([\w.]+)[.:]\w", target))]
    return hash_code(components, module_names)


def hash_code(components: Collection[Any], module_names: Collection[str] = ()) -> str:
    """Hash `module_names`, the modules that define `components`, and all that they import, except libraries."""
    root_names = {*module_names, *(component.__module__ for component in components)}
    package_names = {name.partition(".")[0] for name in root_names}
    definitions = [definition for component in components for definition in getattr(component, "__mro__", [component])]
    pending_names = root_names | {definition.__module__ for definition in definitions}
    texts = {}
    while pending_names:
        name = pending_names.pop()
        if name not in texts and _is_hashed(name, package_names) and (source := _read_module(name)):
            texts[name] = source.text
            pending_names.update(source.imported_names)
    bytecode = [] if "__main__" in texts else _describe_interactive_definitions(definitions)
    return xxhash.xxh32_hexdigest(repr([sorted(texts.items()), bytecode]).encode())


def chain_code_hashes(stored_hash: str | None, current_hash: str) -> str:
    """Return the hash of a run that continues under `current_hash`, which equals neither hash if the two differ."""
    stored_hash = stored_hash or UNKNOWN_CODE
    return stored_hash if stored_hash.endswith(current_hash) else f"{stored_hash}+{current_hash}"


def _is_hashed(module_name: str, component_package_names: Collection[str]) -> bool:
    package_name = module_name.partition(".")[0]
    if package_name == "curlrun":
        return module_name.startswith(HASHED_CURLRUN_PACKAGES)
    if package_name in component_package_names:
        return True
    spec = None if package_name in sys.stdlib_module_names else _find_spec(package_name)
    if spec is None:
        return False
    locations = spec.submodule_search_locations or [spec.origin or ""]
    is_installed = any(next(Path(location).parent.glob("*.dist-info"), None) for location in locations)
    return not is_installed


def _find_spec(module_name: str) -> ModuleSpec | None:
    """Unlike `find_spec`, this imports no parent package, since that would run code which the run may not use."""
    if module_name in sys.modules:
        return getattr(sys.modules[module_name], "__spec__", None)
    parent_name, _, name = module_name.rpartition(".")
    if not parent_name:
        return find_spec(name)
    parent = _find_spec(parent_name)
    locations = parent.submodule_search_locations if parent else None
    return PathFinder.find_spec(name, list(locations)) if locations else None


def _read_module(module_name: str) -> _ModuleSource | None:
    """An imported module is read once, because a later edit does not change the code that this process runs."""
    spec = _find_spec(module_name)  # a new object unless the module is imported, and after it is reloaded
    if (source := _module_sources.get(module_name)) and source.spec is spec:
        return source
    path = spec.origin if spec else getattr(sys.modules.get(module_name), "__file__", None)  # a script has no spec
    if not path or not path.endswith(".py"):
        return None
    try:
        tree = ast.parse(Path(path).read_bytes())
    except OSError, SyntaxError:  # the module cannot be imported, so it has no effect on the run
        return None
    package_name = module_name if path.endswith("__init__.py") else module_name.rpartition(".")[0]
    imported_names = list(filter(None, [package_name, *_iter_imported_names(tree, package_name)]))
    _module_sources[module_name] = _ModuleSource(spec, ast.unparse(tree), imported_names)
    return _module_sources[module_name]


def _iter_imported_names(tree: ast.Module, package_name: str) -> Iterator[str]:
    """Yield the absolute name of each possible module in the import statements, also of those inside functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import outside a package
                module_name = resolve_name("." * node.level + (node.module or ""), package_name)
                yield module_name
                yield from (f"{module_name}.{alias.name}" for alias in node.names)


def _describe_interactive_definitions(definitions: list[Any]) -> list[object]:
    """A notebook has no source file: return the bytecode of its `definitions`, and the globals that they use."""
    namespace = vars(sys.modules["__main__"])
    descriptions: list[object] = []
    pending_values = [value for value in definitions if value.__module__ == "__main__"]
    visited_ids = set()
    while pending_values:
        value = pending_values.pop()
        if isinstance(value, int | float | str):
            descriptions.append(value)
        elif isinstance(value, tuple):
            pending_values += value
        elif isinstance(value, CodeType):
            descriptions.append((value.co_code, value.co_names))
            global_names = [entry.argval for entry in dis.get_instructions(value) if entry.opname == "LOAD_GLOBAL"]
            pending_values += [value.co_consts, *map(namespace.get, global_names)]
        elif getattr(value, "__module__", None) == "__main__" and id(value) not in visited_ids:
            visited_ids.add(id(value))
            if inspect.isclass(value):
                pending_values += [member for name, member in vars(value).items() if name != "__firstlineno__"]
            elif inspect.isfunction(function := inspect.unwrap(value)):
                pending_values += [function.__code__, function.__defaults__]
    return descriptions
