"""Puts gradplan in DDP's place, in a Python process that a launcher has started.

Any Python may run this, even one that lacks gradplan. It imports gradplan only when a DDP is built.
"""

import importlib
import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow each process down.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def _patch_at_first_use(ddp: "Any") -> None:
    def construct(cls: type, /, *args: object, **kwargs: object) -> object:
        ddp.__new__ = staticmethod(construct_stock)
        try:
            importlib.import_module("gradplan._patch")  # It applies the launcher's patch.
        except ImportError as error:
            print(f"gradplan: this is stock DDP, in {sys.executable}: {error}", file=sys.stderr)
        return ddp.__new__(cls, *args, **kwargs)

    def construct_stock(cls: type, /, *args: object, **kwargs: object) -> object:
        return object.__new__(cls)

    for function in construct, construct_stock:
        vars(function)["__wrapped__"] = ddp.__init__  # For `inspect.signature`.
    ddp.__new__ = staticmethod(construct)


class _DdpWatch:
    """A finder of modules that finds none itself, and acts once DDP's has been imported."""

    def find_spec(self, name: str, *where: "Any") -> "ModuleSpec | None":
        if name != "torch.nn.parallel.distributed":
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, *where) for finder in others)))
        execute = spec.loader.exec_module

        def execute_and_patch(module: "ModuleType") -> None:
            del spec.loader.exec_module
            execute(module)
            _patch_at_first_use(module.DistributedDataParallel)

        spec.loader.exec_module = execute_and_patch
        return spec  # type: ignore[no-any-return]


def _run_the_environments_own() -> None:
    """This file has hidden it."""
    ours = sys.modules.pop(__name__)
    sys.path[:] = [path for path in sys.path if f"{path}{os.sep}sitecustomize.py" != __file__]
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = ours


sys.meta_path.insert(0, _DdpWatch())
_run_the_environments_own()
