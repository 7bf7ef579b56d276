# shellcheck shell=bash
# What the actions' steps share. Each step sources this, and gives it the action's inputs as
# environment variables, so that an input is never read as shell code.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
SCRATCH=$RUNNER_TEMP/multirank
# What is cached or uploaded. The Actions cache finds an entry only under the path that it was saved
# from, and a path in the workspace is the same on every runner.
KEPT=$GITHUB_WORKSPACE/.multirank-ci
export PATH=$SCRATCH/venv/bin:$SCRATCH/uv/bin:$PATH
export VIRTUAL_ENV=$SCRATCH/venv
if [[ ${CACHE:-} == true ]]; then
    export UV_CACHE_DIR=$KEPT/downloads MULTIRANK_CACHE=$KEPT/kernels
fi

fail() {
    echo "::error title=multirank::$*"
    exit 1
}

# expect INPUT VALUE PATTERN MEANING
expect() {
    [[ $2 =~ ^($3)$ ]] || fail "The input '$1' must be $4, not ${2@Q}."
}

# split ARRAY TEXT: fills the array with the words of the text. Quotes group; nothing is expanded.
split() {
    python3 -I -c '
import shlex, sys
try:
    print(*shlex.split(sys.argv[1]), "", sep="\0", end="")
except ValueError as error:
    sys.exit(str(error))' "$2" >"$SCRATCH/words" || fail "Could not split ${2@Q} into words."
    mapfile -d '' "$1" <"$SCRATCH/words"
}

make_environment() {
    rm -rf "$SCRATCH" "$KEPT"
    mkdir -p "$SCRATCH"
    hash -r
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
        fail "multirank needs python3, 3.10 or newer: put actions/setup-python before this step."
    local text
    for text in "${TESTS:-}" "${PYTEST_ARGS:-}" "${PACKAGES:-}"; do
        split _ "$text" # an open quote should not wait for the downloads to be found
    done
    python3 -m pip install --quiet --target "$SCRATCH/uv" uv
    uv venv --quiet --no-project --python "$(command -v python3)" "$VIRTUAL_ENV"
    hash -r
}

# The version that was asked for, or the newest that the suite's known bugs were recorded on.
torch_version() {
    if [[ -n ${TORCH:-} ]]; then
        echo "$TORCH"
    else
        sed -n 's/^install = torch==\([^ ]*\).*/\1/p' "$ROOT/releases/sets.ini" | sort -V | tail -n 1
    fi
}

install_torch() {
    local from=("--torch-backend=$BUILD") version
    [[ -z $INDEX ]] || from=("--index=$INDEX")
    version=$(torch_version)
    uv pip install "${from[@]}" "torch==$version" ||
        fail "torch $version could not be installed; the cause is above. If there is no such" \
            "build for this runner's driver, set the input 'torch', 'build' or 'index'."
}

# install_the_rest [REQUIREMENT...]: those, the caller's packages and multirank. Torch stays.
install_the_rest() {
    local packages
    split packages "$PACKAGES"
    packages+=("$@")
    [[ -z $TESTS ]] || packages+=("$ROOT")
    uv pip freeze | grep -E '^(torch|torchao)==' >"$SCRATCH/pins.txt"
    if ((${#packages[@]})); then
        uv pip install --constraints "$SCRATCH/pins.txt" "${packages[@]}" ||
            fail "The input 'packages' could not be installed beside" \
                "$(paste -s -d ' ' "$SCRATCH/pins.txt"); the cause is above."
    fi
    [[ -n $TESTS ]] || python "$ROOT/scripts/install.py" suite
}

# Running a kernel finds a driver that is too old for this build, and a GPU that it leaves out.
check_gpus() {
    python -I -c '
import sys, torch
device, wanted = sys.argv[1], int(sys.argv[2])
print("torch", torch.__version__, "is built for CUDA", torch.version.cuda, flush=True)
(torch.ones(1, device=device) + 1).item()
if device == "cuda" and (found := torch.cuda.device_count()) < wanted:
    sys.exit(f"torch sees {found} GPUs, and the input \"gpus\" asks for {wanted}")' "$DEVICE" "${GPUS:-1}" && return
    nvidia-smi || true
    fail "This torch cannot use the runner's GPUs; the cause and the driver's version are above." \
        "If the driver is too old, take a build of torch for an older CUDA."
}

# run_tests RESULTS [PYTEST_ARG...]: the caller's tests, or else the suite.
run_tests() {
    local tests more options=("--multirank-device=$DEVICE" "--multirank-results=$1" "${@:2}")
    split tests "$TESTS"
    split more "$PYTEST_ARGS"
    if [[ -n $TESTS ]]; then
        python -m pytest "${options[@]}" "${tests[@]}" "${more[@]}"
    else
        multirank run -n auto --multirank-grid=pairs "${options[@]}" "${more[@]}"
    fi
}
