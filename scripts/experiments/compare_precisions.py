"""The paired comparison of docs/loss.md: `moe-mx fidelity` on the Python source of torch and transformers.

    python -m scripts.experiments.compare_precisions --out runs/fidelity

It runs eight branches at once on one GPU. Arguments go to `moe-mx fidelity`, and win over those given here.
"""

import importlib.util
import sys
from pathlib import Path

from moe_mx.cli import main
from moe_mx.recipes.data.text import python_sources, standard_library


def sources() -> list[str]:
    """About 100 MB of text that needs no network."""
    files = standard_library()
    for package in ("torch", "transformers"):
        if (spec := importlib.util.find_spec(package)) is None or spec.origin is None:
            sys.exit(f"the text is the source of {package}, which is not installed; name other text with --data")
        files += python_sources(Path(spec.origin).parent)
    return [str(file) for file in files]


if __name__ == "__main__":
    given = any(argument.partition("=")[0] == "--data" for argument in sys.argv)
    data = [] if given else ["--data", *sources()]
    sys.exit(main(["fidelity", *data, "--preset", "medium", "--jobs", "8", *sys.argv[1:]]))
