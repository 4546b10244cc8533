#!/usr/bin/env bash
# Checks the CUDA paths: the tests, then bf16 steps of each model at paper size.
#
#   scripts/check_gpu.sh [SEMANTICKITTI_ROOT [NUSCENES_ROOT [TRAIN_SPLIT]]]
#
# Without roots it uses the generated sample. PYTHON names an interpreter other than .venv's.
set -euo pipefail
top="$(cd "$(dirname "$0")/.." && pwd)"
python="${PYTHON:-$top/.venv/bin/python}"
export WANDB_MODE=offline WANDB_ERROR_REPORTING=false

"$python" -c 'import torch; print(torch.__version__, torch.cuda.get_device_name())'
"$python" -m pytest "$top/tests" -k cuda

steps=(--trainer.accelerator cuda --trainer.max_steps 6 --trainer.limit_val_batches 2)
steps+=(--data.batch_size 2 --trainer.profiler simple)
"$python" -m ringvox fit -c seg/semantickitti --data.root "${1:-@sample}" "${steps[@]}"
"$python" -m ringvox fit -c occ/openoccupancy --data.root "${2:-@sample}" \
    --data.train_split "${3:-train}" "${steps[@]}"
