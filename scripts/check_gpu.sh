#!/usr/bin/env bash
# Tests the CUDA paths on this machine's GPU, and prints a short report to compare with the one in
# docs/speed.md. It needs 40 GB of GPU memory.
#
#   scripts/check_gpu.sh [DATA [MODEL...]]
#
# Each section is printed as it ends, the most important first. One that fails is named, and the
# rest still run. The script ends within SECONDS_IN_ALL, by default 570, and names what it left out.
#
# DATA is as for `make bench`; without it, or if it is empty, the generated sample is used. PYTHON
# names an interpreter other than .venv's.
set -uo pipefail
top="$(cd "$(dirname "$0")/.." && pwd)"
python="${PYTHON:-$top/.venv/bin/python}"
log="$(mktemp -t ringvox-gpu-XXXXXX.log)"
export WANDB_MODE=offline WANDB_ERROR_REPORTING=false RINGVOX_DATA="${1:-}" PYTHONUNBUFFERED=1
models=("${@:2}")
((${#models[@]})) || models=(R-at-2 PVP joint C R fusion MinkUNet34 LitePT)
status=0

# section NAME MOST_SECONDS COMMAND...
section() {
    local name="$1" most="$2" left=$((${SECONDS_IN_ALL:-570} - SECONDS)) began=$SECONDS
    shift 2
    if ((left < 15)); then
        echo "$name: left out, for lack of time."
        return
    fi
    local errors code
    errors="$(mktemp)"
    timeout --kill-after 5 $((left < most ? left : most)) "$@" 2>"$errors"
    code=$?
    grep -hE '^(CUDA graphs|Sparse back end):' "$errors" | sort -u
    case $code in
        0) echo "$name: done in $((SECONDS - began)) s." ;;
        124 | 137) echo "$name: out of time after $((SECONDS - began)) s." ;;
        *) tail -n 15 "$errors" && echo "$name: FAILED." ;;
    esac
    cat "$errors" >>"$log" && rm "$errors"
    ((code == 0)) || status=1
}

section "The GPU" 120 "$python" -c '
import sys, torch
from ringvox.devices import gpu_fault
from ringvox.sparse.choice import backend_for

if fault := gpu_fault():
    sys.exit(fault)
if not torch.cuda.is_available():
    sys.exit("torch sees no GPU here.")
backend_for(torch.ones(1, device="cuda"))'
((status == 0)) || exit 1

tests=("$top"/tests/{test_gpu.py,sparse,models,checkpoint,test_losses.py,test_metrics.py,cli/test_failures.py})
section "Tests" 180 "$python" -m pytest --quiet --no-header --tb=line --disable-warnings -rfE \
    --numprocesses auto --maxprocesses 12 "${tests[@]}" \
    -k "cuda or triton or (torchsparse and test_backends) or test_gpu"

bench=("$python" "$top/scripts/bench" --seconds 1)
section "${models[0]}" 90 "${bench[@]}" --only calls --models "${models[0]}"
section "U-Net 34" 120 "${bench[@]}" --only unet
for model in "${models[@]:1}"; do
    section "$model" 90 "${bench[@]}" --only calls --models "$model"
done
echo "The whole log is $log"
exit $status
