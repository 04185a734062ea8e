"""Importing this converts every MoE that transformers loads in the process from then on.

    python -m moe_mx.auto SCRIPT_OR_COMMAND ...
    python -m moe_mx.auto -m MODULE ...

does the same for a Python program that cannot import it, and for every Python process which that program starts.

MOE_MX_CONFIG   fields of moe_mx.Config, such as scales=strict,saved=mxfp8
MOE_MX_CODES    frozen or trainable, to keep only the experts' codes, as quantize_experts does
"""

import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

STARTUP = Path(__file__).parent / "integrations" / "startup"


def _launch(arguments: list[str]) -> NoReturn:
    """Becomes the program. Trainers start their ranks as new processes, which only the environment reaches."""
    if not arguments or (arguments[0].startswith("-") and arguments[0] != "-m"):
        print(__doc__, file=sys.stderr)
        sys.exit(0 if arguments[:1] in (["-h"], ["--help"]) else 2)
    if arguments[0] != "-m" and not Path(arguments[0]).is_file():
        if (found := shutil.which(arguments[0])) is None:
            sys.exit(f"moe_mx.auto: {arguments[0]!r} must be a Python file, a Python command on the PATH, or -m MODULE")
        arguments[0] = found
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
    unbuffered = ["-u"] if "-u" in sys.orig_argv[: -len(sys.argv)] else []  # as torchrun asks
    os.execv(sys.executable, [sys.executable, *unbuffered, *arguments])


if __name__ == "__main__":
    _launch(sys.argv[1:])
else:
    from moe_mx.integrations.automatic import install

    install()
