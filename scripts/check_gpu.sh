#!/usr/bin/env bash
# Checks the CUDA paths: the tests, bf16 steps of each model at paper size, then the benchmarks.
#
#   scripts/check_gpu.sh [SEMANTICKITTI_ROOT [NUSCENES_ROOT [TRAIN_SPLIT]]]
#
# Without roots it uses the generated sample. RINGVOX_DATA is `make bench`'s DATA, and PYTHON names
# an interpreter other than .venv's.
set -euo pipefail
top="$(cd "$(dirname "$0")/.." && pwd)"
python="${PYTHON:-$top/.venv/bin/python}"
export WANDB_MODE=offline WANDB_ERROR_REPORTING=false

"$python" -c 'import torch; print(torch.__version__, torch.cuda.get_device_name())'
"$python" -m pytest "$top/tests" -k "cuda or test_backends"

steps=(--trainer.accelerator cuda --trainer.max_steps 6 --trainer.limit_val_batches 2)
steps+=(--data.batch_size 2 --trainer.profiler simple)
"$python" -m ringvox fit -c seg/semantickitti --data.root "${1:-@sample}" "${steps[@]}"
"$python" -m ringvox fit -c occ/openoccupancy --data.root "${2:-@sample}" \
    --data.train_split "${3:-train}" "${steps[@]}"
"$python" -m ringvox fit -c occ/openoccupancy-fusion --data.root "${2:-@sample}" \
    --data.train_split "${3:-train}" --model.network.camera.weights random "${steps[@]}"
if (($("$python" -c 'import torch; print(torch.cuda.device_count())') > 1)); then
    "$python" -m ringvox fit -c occ/semantickitti --data.root @sample --trainer.devices 2 "${steps[@]}"
fi
for recipe in seg/semantickitti occ/semantickitti; do
    "$python" -m ringvox fit -c "$recipe" --data.root @sample --sparse_backend triton "${steps[@]}"
done

"$python" "$top/scripts/bench" --only layers convolutions unet maps descriptor scoring models
