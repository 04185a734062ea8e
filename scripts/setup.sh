# Sourced by train.sh and test.sh: makes .venv if it is missing, installs the extra named in $1 and activates it.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
[ -x "$root/.venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
source "$root/.venv/bin/activate"
installed="$root/.venv/installed-$1.toml"
if ! cmp -s "$root/pyproject.toml" "$installed"; then
  echo "Installing moe-mx[$1] into .venv; the first time, torch takes a few minutes." >&2
  pip install --quiet --editable "$root[$1]"
  cp "$root/pyproject.toml" "$installed"
fi
