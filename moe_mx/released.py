"""Keeps alive the module paths that stored pickles and released docs name."""

import importlib
import sys

MOVED = {
    "baseline": "nn.baseline",
    "dense": "nn.linear",
    "experts": "nn.experts",
    "extension": "registration",
    "integrations.published": "integrations.checkpoints",
    "integrations.published.saved": "integrations.checkpoints.saved",
    "moe": "nn.moe",
    "numerics": "functional.probe",
    "router": "nn.router",
    "tensor": "formats.tensor",
}

for _old, _new in MOVED.items():
    sys.modules[f"moe_mx.{_old}"] = importlib.import_module(f"moe_mx.{_new}")
    if "." not in _old:
        setattr(sys.modules["moe_mx"], _old, sys.modules[f"moe_mx.{_old}"])
