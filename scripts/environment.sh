# Sourced by the set-up commands. `use_environment FOLDER EXTRAS` makes a virtual environment in the
# project's root if it is missing or out of date, and puts it first on the PATH.

root="$(cd "$(dirname "$0")/.." && pwd)"

use_environment() {
    # Compiling every library ahead takes minutes, so each module is compiled when it is first used.
    unset PYTHONDONTWRITEBYTECODE
    venv="$root/$1"
    if ! cmp -s "$root/pyproject.toml" "$venv/installed-from"; then
        "${PYTHON:-python3}" -c 'import sys; sys.version_info >= (3, 11) or sys.exit("clipft needs Python 3.11 or newer. Name one with PYTHON=.")'
        echo "Installing into $venv. torch is large, so this can take a few minutes."
        "${PYTHON:-python3}" -m venv "$venv"
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile --editable "$root$2"
        cp "$root/pyproject.toml" "$venv/installed-from"
    fi
    PATH="$venv/bin:$PATH"
}
