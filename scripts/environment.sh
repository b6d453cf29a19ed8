# Sourced by the set-up commands. `use_environment FOLDER EXTRAS` makes a virtual environment in the
# project's root if it is missing or out of date, and puts it first on the PATH.

root="$(cd "$(dirname "$0")/.." && pwd)"

# uv is several times as fast as pip, but does not read pip's settings, so it is given those that matter.
install_with_uv() (
    python="$1" && shift
    "$python" -m pip install --quiet --disable-pip-version-check uv
    settings="$("$python" -m pip config list)"
    for pair in index-url=UV_INDEX_URL extra-index-url=UV_EXTRA_INDEX_URL constraint=UV_CONSTRAINT cert=SSL_CERT_FILE; do
        value="$(printf '%s\n' "$settings" | sed -n "s/^[^.]*\.${pair%=*}='\(.*\)'$/\1/p" | sed 's/\\n/ /g; q')"
        [ -z "$value" ] || export "${pair#*=}=$value"
    done
    "$python" -m uv pip install --quiet --python "$python" --index-strategy unsafe-best-match "$@"
)

use_environment() {
    # Compiling every library ahead takes minutes, so each module is compiled when it is first used.
    unset PYTHONDONTWRITEBYTECODE
    venv="$root/$1"
    if ! cmp -s "$root/pyproject.toml" "$venv/installed-from"; then
        "${PYTHON:-python3}" -c 'import sys; sys.version_info >= (3, 11) or sys.exit("clipft needs Python 3.11 or newer. Name one with PYTHON=.")'
        echo "Installing into $venv. torch is large, so this can take a few minutes."
        [ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
        install_with_uv "$venv/bin/python" --editable "$root$2"
        cp "$root/pyproject.toml" "$venv/installed-from"
    fi
    PATH="$venv/bin:$PATH"
}
