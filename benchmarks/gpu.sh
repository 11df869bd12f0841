#!/usr/bin/env bash
# Checks and measures accel on a GPU, from a checkout that need not be installed, with no network. See docs/gpu.md.
#
#   benchmarks/gpu.sh [STAGE...]     the five main stages, or those named; --list prints every name
#
# OUT            the folder for the archive of results; benchmarks/results/gpu by default
# PYTHON         an interpreter with JAX for CUDA and the packages below; python3 by default
# BENCH_FLAGS    added to each `accel bench kernels`, such as --host-clock
# STAGE_SECONDS  one time limit for every stage, in place of the schedule
set -uo pipefail

# The most valuable come first. Time that a stage leaves over goes to the next.
MAIN_STAGES=(doctor throughput targets tests tune)
declare -A SCHEDULE=([doctor]=210 [throughput]=240 [targets]=90 [tests]=420 [tune]=540) # 9 minutes for three, 25 for all
OTHER_STAGES=(
    peers decode prefill mixed around layers tune-decode tune-prefill tune-around tune-layers
    {ragged,single}-{qwen2.5-0.5b,qwen3-0.6b} penalty schema fp8 int4 cascade
)
LEAST_SECONDS=540 # of a whole run, and of each other stage
GRACE_SECONDS=5   # from interrupting a stage to killing it
PACK_SECONDS=10   # between updates of the archive

# MODULE, or MODULE:PACKAGE where the names differ.
PACKAGES=(jax triton onnx filelock jinja2 msgspec yaml:pyyaml rich safetensors tokenizers typer)
TEST_PACKAGES=(pytest xdist:pytest-xdist onnxruntime)

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PYTHON=${PYTHON:-python3}
OUT=${OUT:-$ROOT/benchmarks/results/gpu}

refuse() {
    echo "gpu.sh: $*" >&2
    exit 2
}

is_emulated() { [[ ${ACCEL_EMULATED_GPU:-} == 1 ]]; }

accel() { "$PYTHON" -m accel "$@"; }

# kernels NAME FLAG...: starts no measurement in the stage's last half minute, so that it can finish its table.
kernels() {
    local flags
    read -ra flags <<<"${BENCH_FLAGS:-}"
    local seconds=$((LIMIT > 60 ? LIMIT - 30 : LIMIT / 2))
    accel bench kernels --seconds "$seconds" --output "$RESULTS/$1.json" "${flags[@]}" "${@:2}" | tee "$RESULTS/$1.md"
}

# generation SHAPE WORKLOAD...: each workload with and without capture_loop, on random bfloat16 weights.
# SHAPE-int4 has them rounded to 4 bits, and OPTION is one more flag of the engine.
generation() {
    local model=$SCRATCH/$1 shape=${1%-int4} workload form status=0
    [[ -d $SCRATCH/$shape ]] || accel convert "$shape" "$SCRATCH/$shape" --dtype bfloat16 || return
    [[ -d $model ]] || "$PYTHON" "$ROOT/benchmarks/quantize.py" "$SCRATCH/$shape" "$model" || return
    for workload in "${@:2}"; do
        for form in no-capture-loop capture-loop; do
            echo "$workload on $1, --$form"
            accel bench generate "$model" --workload "$workload" "--$form" ${OPTION:+"--$OPTION"} --json |
                tee "$RESULTS/$workload-$1${OPTION:+-${OPTION#*=}}-$form.json" || status=1
        done
    done
    return $status
}

sweep() {
    local plot=()
    [[ $(missing matplotlib) ]] || plot=(--plot "$RESULTS/$1.png")
    kernels "$1" --shape "$2" "${plot[@]}"
}

gpu_tests() {
    cd "$ROOT" || return
    # Only the files that have such tests, by mark or by backend: others import optional packages even to be collected.
    local files
    mapfile -t files < <(grep -rlE --include='test_*.py' 'mark\.gpu|paged_cases import .*(KERNELS|every_backend)' tests)
    # Most of the time goes to compiling, so several processes share the GPU.
    XLA_PYTHON_CLIENT_PREALLOCATE=false "$PYTHON" -m pytest -m gpu -v --tb=short -n 6 -p no:cacheprovider "${files[@]}"
}

# stage NAME: the body of a stage, in a shell of its own.
stage() {
    set -o pipefail
    trap 'exit 130' INT
    case $1 in
    doctor) accel doctor ;;
    throughput) generation qwen2.5-0.5b ragged single ;;
    targets) kernels targets --shape targets --impl triton ;;
    tests) gpu_tests ;;
    tune | tune-*) kernels "$1" --tune --shape "$1" ;;
    ragged-* | single-*) generation "${1#*-}" "${1%%-*}" ;;
    penalty | schema) generation qwen2.5-0.5b "ragged-$1" ;;
    fp8) OPTION=kv-cache-dtype=fp8 generation qwen3-0.6b ragged ;;
    int4) generation qwen2.5-0.5b-int4 ragged single ;;
    cascade) generation qwen2.5-0.5b long-prefix && OPTION=cascade-attention generation qwen2.5-0.5b long-prefix ;;
    peers) sweep peers targets ;;
    *) sweep "$1" "$1" ;;
    esac
}

# Prints those of the given packages that are not installed. It imports none, so it answers at once.
missing() {
    "$PYTHON" -c 'import sys; from importlib.util import find_spec
print(*(entry.split(":")[-1] for entry in sys.argv[1:] if not find_spec(entry.split(":")[0])))' "$@"
}

check_host() {
    local needed=("${PACKAGES[@]}") absent problem
    [[ " $* " != *" tests "* ]] || needed+=("${TEST_PACKAGES[@]}")
    [[ " $* " != *" schema "* ]] || needed+=(outlines_core:outlines-core)
    absent=$(missing "${needed[@]}") || refuse "$PYTHON does not run; set PYTHON to an interpreter"
    [[ -z $absent ]] || refuse "$PYTHON lacks these packages: $absent"
    # Without this the stages would skip their tests and time the CPU.
    problem=$(timeout -s KILL 60 "$PYTHON" -c 'import jax; jax.devices("cuda")' 2>&1) ||
        refuse "$PYTHON finds no NVIDIA GPU through JAX: ${problem##*$'\n'}"
}

# Replaces the archive in one step, so that even a killed run leaves a whole one.
pack() {
    local tuning=("${ACCEL_KERNEL_SETTINGS%.json}".*json)
    cp "${tuning[@]}" "$RESULTS/tuning" 2>/dev/null # there are none before the first tuning
    cp -R "$RESULTS" "$SCRATCH/snapshot" && find "$SCRATCH/snapshot" -mindepth 1 -empty -delete &&
        tar -czf "$ARCHIVE.partial" -C "$SCRATCH/snapshot" . && mv "$ARCHIVE.partial" "$ARCHIVE"
    local status=$?
    rm -rf "$SCRATCH/snapshot"
    return $status
}

# run_stage NAME SECONDS: shows the stage's output as it comes. Its status is 124 if it reached the limit.
run_stage() {
    local log=$RESULTS/$1.log packed=$SECONDS end=$((SECONDS + $2))
    : >>"$log"
    # An interrupt, since pytest answers one with the failures so far.
    LIMIT=$2 timeout --signal=INT --kill-after=$GRACE_SECONDS "$2" \
        bash -c 'stage "$@"' stage "$1" >>"$log" 2>&1 </dev/null &
    job=$!
    tail -n +1 -f -s 0.1 --pid=$job "$log" &
    local viewer=$!
    while kill -0 $job 2>/dev/null; do
        sleep 0.1
        if ((SECONDS >= packed + PACK_SECONDS)); then
            pack
            packed=$SECONDS
        fi
    done
    wait $job
    local status=$?
    kill -KILL -- -$job 2>/dev/null # whatever the stage left behind would hold the GPU
    job=
    wait $viewer
    ((status == 137 && SECONDS >= end)) && status=124
    return $status
}

# Sets `verdict`, and fails unless the stage passed or does not apply.
attempt() {
    local name=$1 seconds=$2 began=$SECONDS
    if is_emulated && [[ $name != doctor && $name != tests ]]; then
        verdict="skipped, since an emulated GPU gives no timing"
        return
    fi
    if ((seconds < 1)); then
        verdict="not run, since no time was left"
        return 1
    fi
    run_stage "$name" "$seconds"
    local status=$?
    case $status in
    0) verdict=ok ;;
    124) verdict="stopped at the time limit" ;;
    *) verdict="failed with status $status; see $name.log" ;;
    esac
    is_emulated && verdict+=" (emulated GPU; not a GPU run)" || verdict+=" ($((SECONDS - began)) s)"
    return $status
}

allowance() {
    local seconds=${SCHEDULE[$1]:-$LEAST_SECONDS}
    is_emulated && seconds=$((10 * seconds))
    echo "$seconds"
}

finish() {
    trap '' INT TERM HUP
    if [[ $job ]]; then
        kill -INT "$job" 2>/dev/null # `timeout` passes it on, and kills after the grace
        wait "$job"
        kill -KILL -- "-$job" 2>/dev/null
        echo "$name: interrupted" >>"$RESULTS/summary.txt"
    fi
    pack || refuse "$ARCHIVE cannot be written; the results are in $RESULTS"
    echo
    cat "$RESULTS/summary.txt"
    echo "results: $ARCHIVE"
    rm -rf "$SCRATCH"
}

all_stages=("${MAIN_STAGES[@]}" "${OTHER_STAGES[@]}")
if [[ ${1:-} == --list ]]; then
    printf '%s\n' "${all_stages[@]}"
    exit
fi
for name in "$@"; do
    [[ $name != *" "* && " ${all_stages[*]} " == *" $name "* ]] || refuse "no stage '$name'; there are: ${all_stages[*]}"
done
(($#)) || set -- "${MAIN_STAGES[@]}"

export PYTHONPATH=$ROOT:$ROOT/kernels${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
export JAX_PLATFORMS=cuda,cpu HF_HUB_OFFLINE=1 FLASHINFER_NO_DOWNLOAD=1
# In the checkout, so that tuning carries over to later runs, also on a copy of it.
ACCEL_KERNEL_SETTINGS=$(realpath -m "${ACCEL_KERNEL_SETTINGS:-$ROOT/benchmarks/results/tuning/kernel-settings.json}")
check_host "$@"

mkdir -p "$OUT" && SCRATCH=$(mktemp -d) || exit 2
[[ -w $OUT ]] || refuse "$OUT cannot be written; set OUT to another folder"
RESULTS=$SCRATCH/results
ARCHIVE=$(realpath "$OUT")/accel-$(is_emulated && echo emulated || echo gpu)-$(date -u +%Y%m%d-%H%M%S).tar.gz
mkdir -p "$RESULTS/tuning"
: >"$RESULTS/summary.txt"
unset OPTION
export ACCEL_KERNEL_SETTINGS PYTHON RESULTS ROOT SCRATCH
export -f accel generation gpu_tests kernels missing stage sweep

job=
trap finish EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 143' TERM

# Deadlines count from the script's start. A short list of stages gives its first what it lacks of LEAST_SECONDS.
deadline=$LEAST_SECONDS
for name in "$@"; do
    deadline=$((deadline - $(allowance "$name")))
done
deadline=$((deadline > 0 ? deadline : 0))

status=0
for name in "$@"; do
    deadline=$((deadline + $(allowance "$name")))
    echo "== $name"
    attempt "$name" "${STAGE_SECONDS:-$((deadline - SECONDS - 2 * GRACE_SECONDS))}" || status=1
    echo "$name: $verdict" | tee -a "$RESULTS/summary.txt"
    pack
done
exit $status
