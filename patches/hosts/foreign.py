"""The one test of "is this still the host's code?".

A forward of ours skips the host's method and all that it would call. So we walk that code: the method on the module
and on its classes, its hooks, its parts, and every function that it names, in its file, its closure or another module.
Each must have been compiled in the host's or PyTorch's own files, which `functools.wraps` cannot feign. The walk notes
every name that it looked up, and asking again only checks that these still give the same objects.
"""

import functools
import linecache
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from ..settings import Module

_LIBRARIES = frozenset({"torch", "comfy_kitchen", *sys.stdlib_module_names})
# Ours go through the first few too. The others are behind the host's dense attention, which is ours to replace.
_UNWATCHED = re.compile(
    r"(un)?cast_bias_weight|run_every_op|model_management|log(ging)?|\w*(sage|flash|xformers|int8_attention)\w*"
)
_OURS = __name__.removesuffix("hosts.foreign")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


class Ours:
    """Marks a callable that Thyme puts on a module."""


class Watch:
    """Called, it names a pack that has patched what it watches. Traced code gets the answer from before its forward."""

    def __init__(self, walk: Callable[["Watch"], Iterator[Any]], others: Sequence["Watch"] = ()) -> None:
        self._walk, self._others = walk, others
        # Apart, as a pair for each would soon make Python collect all of ComfyUI's garbage.
        self._scopes: list[Mapping[str, Any]] = []
        self._names: list[str] = []
        self._values: list[Any] | None = None
        self._own: str | None = None
        self._found = self._check()

    def __call__(self) -> str | None:
        return self._found if torch.compiler.is_compiling() else self._check()

    def _check(self) -> str | None:
        if [scope.get(name) for scope, name in zip(self._scopes, self._names, strict=True)] != self._values:
            self._scopes, self._names, self._values = [], [], []
            self._own = next(iter([pack_of(each) for each in self._walk(self)]), None)
        self._found = self._own
        for other in self._others:
            self._found = self._found or other._check()
        return self._found

    def look_up(self, scope: Mapping[str, Any], name: str) -> Any:
        assert self._values is not None
        value = scope.get(name)
        self._scopes.append(scope)
        self._names.append(name)
        self._values.append(dict(value) if isinstance(value, dict) else value)
        return value


class Inspector:
    """`packages` begin the names of the host's modules."""

    def __init__(self, packages: tuple[str, ...]) -> None:
        self.packages = packages
        self._classes: dict[tuple[type, str], tuple[Watch, set[str]]] = {}
        self._functions: dict[Any, Watch] = {}
        self._reaches: dict[object, tuple[dict[type, list[str]], list[Watch]]] = {}
        self._every_module = Watch(_global_hooks)

    def watch(self, module: Module, method: str, bypassed: Sequence[Module]) -> Watch:
        """All that a call of the module's own method would run, where it calls the parts in `bypassed`."""
        entries = [(module, method), *((part, "forward") for part in bypassed)]
        if (kinds := ((type(module), method), tuple(dict.fromkeys(map(type, bypassed))))) not in self._reaches:
            self._reaches[kinds] = self._reach(*kinds)
        methods, shared = self._reaches[kinds]
        by_part = [methods[type(part)] for part in (module, *bypassed)]  # a run may change a module's class
        parts = {part: dict(vars(part)["_modules"]) for part, _ in entries if bypassed}

        def walk(watch: Watch) -> Iterator[Any]:
            for part, reached in zip((module, *bypassed), by_part, strict=True):
                names = (name for name in reached if part is not module or name != method)
                yield from _on_instance(watch, part, names, hooks=part is not module)
            for part, children in parts.items():
                now = watch.look_up(vars(part), "_modules")
                yield from (now.get(name) for name, child in children.items() if now.get(name) is not child)

        return Watch(walk, shared)

    def _reach(self, entry: tuple[type, str], kinds: tuple[type, ...]) -> tuple[dict[type, list[str]], list[Watch]]:
        """Each class's methods that a call may run, and their watches."""
        classes = {key: self._class(*key) for key in (entry, *((kind, "forward") for kind in kinds))}
        named = set().union(*(names for _, names in classes.values()))
        # A block may call any method of its parts.
        for kind in (entry[0], *kinds):
            classes |= {(kind, name): self._class(kind, name) for name in _methods(kind, named)}
        classes |= {(kind, "__call__"): self._class(kind, "__call__") for kind in kinds}
        methods = {kind: [name for owner, name in classes if owner is kind] for kind in (entry[0], *kinds)}
        return methods, [each for each, _ in classes.values()] + [self._every_module] * bool(kinds)

    def watch_methods(self, modules: Sequence[Module], methods: Sequence[str], hooks: bool = False) -> Watch:
        """Only whether these are themselves the host's, and with `hooks`, whether anything sees the modules' calls."""

        def walk(watch: Watch) -> Iterator[Any]:
            for module in modules:
                yield from _on_instance(watch, module, methods, hooks)
            for kind in {base for module in modules for base in type(module).__mro__}:
                for name in methods:
                    yield from self._foreign(watch.look_up(vars(kind), name), None, set())

        return Watch(walk, [self._every_module] * hooks)

    def watch_function(self, function: Any) -> Watch:
        if function not in self._functions:
            self._functions[function] = Watch(lambda watch: self._foreign(function, watch, set()))
        return self._functions[function]

    def _class(self, kind: type, method: str) -> tuple[Watch, set[str]]:
        """Its watch, which all modules of the class share, and the names in its code."""
        if (kind, method) not in self._classes:
            seen: set[Any] = set()

            def walk(watch: Watch) -> Iterator[Any]:
                seen.clear()
                for base in kind.__mro__[:-1]:
                    yield from self._foreign(watch.look_up(vars(base), method), watch, seen)

            watch = Watch(walk)
            names = {name for each in seen if isinstance(each, FunctionType) for name in _names(each.__code__)}
            self._classes[kind, method] = watch, names
        return self._classes[kind, method]

    def _foreign(self, value: Any, watch: Watch | None, seen: set[Any]) -> Iterator[FunctionType]:
        """The functions of others' that calling `value` may run. Without a watch, their names are not followed."""
        for function in functions_of(value):
            if function in seen:
                continue
            seen.add(function)
            scope, code = function.__globals__, function.__code__
            home = str(scope.get("__name__"))
            hosts = home.startswith(self.packages) and code.co_filename == scope.get("__file__")
            if not (hosts or home.startswith(_OURS) or home.partition(".")[0] in _LIBRARIES):
                yield function
                continue
            for cell in function.__closure__ or ():  # a decorator's function
                yield from self._foreign(_contents(cell), watch, seen)
            if hosts and watch is not None:
                yield from self._named(scope, _names(code), watch, seen, [])

    def _named(
        self, scope: dict[str, Any], names: set[str], watch: Watch, seen: set[Any], visited: list[ModuleType]
    ) -> Iterator[FunctionType]:
        for name in sorted(names & scope.keys()):
            if _UNWATCHED.fullmatch(name) or not (callable(scope[name]) or isinstance(scope[name], ModuleType)):
                continue
            value = watch.look_up(scope, name)
            if not isinstance(value, ModuleType):
                yield from (each for each in self._foreign(value, watch, seen) if not _imports(scope, each))
            elif value not in visited:  # as in comfy.ops.linear_input_act
                visited.append(value)
                yield from self._named(vars(value), names, watch, seen, visited)


def pack_of(value: Any) -> str:
    """The folder of the node pack that a callable comes from, or else its file."""
    functions = list(functions_of(value.forward if isinstance(value, nn.Module) else value))
    if not functions:
        return "another pack"
    parts = Path(functions[0].__code__.co_filename).parts
    return parts[parts.index("custom_nodes") + 1] if "custom_nodes" in parts[:-1] else parts[-1]


def _on_instance(watch: Watch, module: Module, methods: Any, hooks: bool) -> Iterator[Any]:
    for name in methods:
        own = watch.look_up(vars(module), name)
        # A pack that is done may put the class's method back by assigning it.
        if not (own is None or isinstance(own, Ours) or own == MethodType(getattr(type(module), name), module)):
            yield own
    for name in _HOOKS if hooks else ():
        yield from watch.look_up(vars(module), name).values()


def _global_hooks(watch: Watch) -> Iterator[Any]:
    for name in _HOOKS:
        yield from watch.look_up(vars(nn.modules.module), f"_global{name}").values()


def functions_of(value: Any) -> Iterator[FunctionType]:
    """The Python functions that a callable begins with. Built-in ones and classes have none."""
    if isinstance(value, FunctionType):
        yield value
    elif isinstance(value, MethodType | staticmethod | classmethod):
        yield from functions_of(value.__func__)
    elif isinstance(value, functools.partial | functools.partialmethod):
        for each in (value.func, *value.args, *value.keywords.values()):
            yield from functions_of(each)
    elif callable(value) and not isinstance(value, type | Ours):
        call = type(value).__call__
        yield from functions_of(call if isinstance(call, FunctionType) else getattr(value, "__wrapped__", None))


def _imports(scope: dict[str, Any], function: FunctionType) -> bool:
    """Whether the function's library is one that this file of the host's imports itself."""
    library = re.escape(str(function.__globals__.get("__name__")).partition(".")[0])
    source = "".join(linecache.getlines(scope.get("__file__") or ""))
    return re.search(rf"^\s*(import|from) {library}\b", source, re.MULTILINE) is not None


def _methods(kind: type, names: set[str]) -> set[str]:
    """Those of the class, less what every module has."""
    return {name for name in names if isinstance(getattr(kind, name, None), FunctionType)} - vars(nn.Module).keys()


@functools.cache
def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
