"""Python runs this as it starts, since `python -m moe_mx.auto` has put this folder first on its path.

It imports `moe_mx.auto` once transformers' models are imported, so a process that has no use for them pays nothing.
"""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any


class _AfterModels:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "transformers.modeling_utils" or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)  # a search may be followed by no import, or by one that fails
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            importlib.import_module("moe_mx.auto")

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _AfterModels())

# The machine's own sitecustomize, which this one hides.
_others = [folder for folder in sys.path if os.path.abspath(folder) != os.path.dirname(os.path.abspath(__file__))]
if (_hidden := importlib.machinery.PathFinder.find_spec("sitecustomize", _others)) and _hidden.loader:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
