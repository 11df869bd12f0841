#!/bin/bash
# Stands in for ptxas and nvlink, so that a "cubin" is the PTX itself, which the mock's driver then interprets.
tool=$(basename "$0")
real=$MOCK_CUDA_HOME/bin/$tool
arguments=("$@")
inputs=()
while (($#)); do
  case $1 in
    --version) exec "$real" --version ;;
    --verbose) exec "$real" "${arguments[@]}" ;; # accel itself, which wants machine code to check for races
    -o)
      output=$2
      shift
      ;;
    -*) ;;
    *) [[ -f $1 ]] && inputs+=("$1") ;;
  esac
  shift
done

# XLA learns the newest PTX version from what ptxas says of a file that has a version and no target.
if [[ $tool == ptxas ]] && { [[ ! $output ]] || ! grep -q '^\.target' "${inputs[@]}"; }; then
  exec "$real" "${arguments[@]}"
fi
{
  cat "${inputs[@]}" | tr -d '\0'
  printf '\0'
} >"$output"
