#!/usr/bin/env bash
# Runs the GPU tests, the tuning and every GPU benchmark, with no network. Each stage is stopped before eight minutes.
#
#   benchmarks/gpu.sh [STAGE...]     all stages, or those named; --list prints their names
#
# OUT          the folder for results and logs; benchmarks/results/gpu by default
# PYTHON       the interpreter in which accel and its cuda, bench and test extras are installed
# BENCH_FLAGS  added to each `accel bench kernels`, such as --host-clock
set -uo pipefail

STAGES=(
    tests tune-decode tune-prefill tune-around targets decode prefill mixed around
    ragged-qwen2.5-0.5b single-qwen2.5-0.5b ragged-qwen3-0.6b single-qwen3-0.6b
)
LIMIT=465       # seconds until a stage is stopped; ten later it is killed
SOFT_LIMIT=380  # until a sweep starts nothing new, so that it can finish its report

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PYTHON=${PYTHON:-python3}

accel() { "$PYTHON" -c 'from accel.cli import main; main()' "$@"; }

kernels() {
    local flags
    read -ra flags <<<"${BENCH_FLAGS:-}"
    accel bench kernels --seconds "$SOFT_LIMIT" "${flags[@]}" "$@"
}

stage() {
    case $1 in
    tests)
        # Most of the time goes to compiling, so several processes share the GPU.
        XLA_PYTHON_CLIENT_PREALLOCATE=false "$PYTHON" -m pytest "$root/tests" -m gpu -q -n 6 >"$OUT/tests.txt"
        ;;
    tune-*)
        kernels --tune --shape "$1" --output "$OUT/$1.json" >"$OUT/$1.md"
        ;;
    ragged-* | single-*)
        accel convert "${1#*-}" "$SCRATCH/model" --dtype bfloat16 &&
            accel bench generate "$SCRATCH/model" --workload "${1%%-*}" --json >"$OUT/$1.json"
        ;;
    *)
        kernels --shape "$1" --output "$OUT/$1.json" --plot "$OUT/$1.png" >"$OUT/$1.md"
        ;;
    esac
}

if [[ ${1:-} == --list ]]; then
    printf '%s\n' "${STAGES[@]}"
    exit
fi
for name in "$@"; do
    if [[ " ${STAGES[*]} " != *" $name "* ]]; then
        echo "gpu.sh: no stage '$name'; there are: ${STAGES[*]}" >&2
        exit 2
    fi
done
(($#)) || set -- "${STAGES[@]}"

export JAX_PLATFORMS=cuda,cpu HF_HUB_OFFLINE=1 FLASHINFER_NO_DOWNLOAD=1
# Without this check the stages would skip their tests and time the CPU.
if ! problem=$("$PYTHON" -c 'import jax; jax.devices("cuda")' 2>&1); then
    echo "gpu.sh: $PYTHON finds no NVIDIA GPU through JAX: ${problem##*$'\n'}" >&2
    exit 2
fi

OUT=${OUT:-$root/benchmarks/results/gpu}
mkdir -p "$OUT" && OUT=$(cd "$OUT" && pwd) && SCRATCH=$(mktemp -d) || exit 2
trap 'rm -rf "$SCRATCH"' EXIT
trap 'kill $! 2>/dev/null; exit 130' INT TERM
export ACCEL_KERNEL_SETTINGS=$OUT/kernel-settings.json # written by the tuning stages, and used by those after them
export root OUT PYTHON SCRATCH SOFT_LIMIT
export -f accel kernels stage

status=0
for name in "$@"; do
    began=$SECONDS
    rm -rf "$SCRATCH/model"
    timeout --kill-after=10 "$LIMIT" bash -c 'stage "$0"' "$name" 2>"$OUT/$name.log" &
    wait $!
    case $? in
    0) verdict=ok ;;
    124) verdict="stopped at the time limit" status=1 ;;
    *) verdict="failed; see $OUT/$name.*" status=1 ;;
    esac
    echo "$name: $verdict ($((SECONDS - began)) s)"
done
exit $status
