#!/usr/bin/env bash
# Sets up .venv and trains a small MoE language model. Arguments go to `moe-mx train`.
set -euo pipefail
source "$(dirname "$0")/setup.sh" recipes
exec moe-mx train "$@"
