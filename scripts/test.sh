#!/usr/bin/env bash
# Sets up .venv, then runs ruff, mypy and the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh" dev
cd "$root"
ruff check .
ruff format --check .
mypy
pytest "$@"
