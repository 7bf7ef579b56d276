# Sourced by the other scripts. `prepare_environment EXTRAS` moves to the repository's root, and
# sets PYTHON to an interpreter that has this project with those extras.
#
# That is the active environment's, if there is one or if the Python on PATH has torch. Otherwise
# it is .venv's, which is made on first use. A torch that is already there is never replaced.

prepare_environment() {
    cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
    # Without bytecode, every import of torch is several times slower.
    unset PYTHONDONTWRITEBYTECODE
    local on_path
    on_path=$(command -v python3 || command -v python || true)
    if [ -n "${VIRTUAL_ENV:-}" ]; then
        PYTHON=$VIRTUAL_ENV/bin/python
    elif [ -n "${CONDA_PREFIX:-}" ] && [ "${CONDA_DEFAULT_ENV:-}" != base ]; then
        PYTHON=$CONDA_PREFIX/bin/python
    elif [ -z "$on_path" ]; then
        echo "multirank needs Python 3.10 or newer, and there is no python3 on PATH" >&2
        exit 2
    elif "$on_path" scripts/install.py --has-torch; then
        PYTHON=$on_path
    else
        PYTHON=$PWD/.venv/bin/python
        if ! "$PYTHON" -c "import pip" 2>/dev/null; then
            echo "Making an environment in .venv" >&2
            "$on_path" -m venv .venv
        fi
    fi
    "$PYTHON" scripts/install.py "$1"
}
