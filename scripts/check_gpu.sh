#!/usr/bin/env bash
# Tests the CUDA paths on this machine's GPU, and prints a short report to compare with the one in
# docs/speed.md. It needs 40 GB of GPU memory.
#
#   scripts/check_gpu.sh [DATA [MODEL...]]
#
# DATA is as for `make bench`; without it, or if it is empty, the generated sample is used. PYTHON
# names an interpreter other than .venv's.
set -euo pipefail
top="$(cd "$(dirname "$0")/.." && pwd)"
python="${PYTHON:-$top/.venv/bin/python}"
log="$(mktemp -t ringvox-gpu-XXXXXX.log)"
trap 'tail -n 30 "$log" >&2; echo "The check failed. Its whole log is $log" >&2' ERR
export WANDB_MODE=offline WANDB_ERROR_REPORTING=false RINGVOX_DATA="${1:-}"
models=("${@:2}")
((${#models[@]})) || models=(R C PVP fusion MinkUNet34 LitePT)

"$python" - 2>>"$log" <<'PYTHON'
import sys, torch
from ringvox.devices import gpu_fault
from ringvox.sparse.choice import backend_for

if fault := gpu_fault():
    sys.exit(fault)
if not torch.cuda.is_available():
    sys.exit("torch sees no GPU here.")
sys.stderr = sys.stdout  # so that the choice of back end is in the report
backend_for(torch.ones(1, device="cuda"))
PYTHON

tests=("$top"/tests/{sparse,models,checkpoint,test_losses.py,test_metrics.py,cli/test_failures.py,test_gpu.py})
"$python" -m pytest --quiet --numprocesses auto --maxprocesses 8 "${tests[@]}" \
    -k "cuda or triton or (torchsparse and test_backends) or test_gpu" >>"$log" 2>&1
echo "Tests: $(tail -n 1 "$log")"

"$python" "$top/scripts/bench" --only unet calls --models "${models[@]}" 2>>"$log"
