"""Joins nmgen to a library that takes seconds to import, without importing it for those who never use it."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType


def when_imported(name: str, act: Callable[[ModuleType], None]) -> None:
    """Calls `act` with the module: now if it is imported, and otherwise before its import returns."""
    if module := sys.modules.get(name):
        act(module)
    else:
        sys.meta_path.insert(0, _Watcher(name, act))


@dataclass(frozen=True)
class _Watcher:
    name: str
    act: Callable[[ModuleType], None]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # An archive has one loader for all its modules.
                    self.act(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
