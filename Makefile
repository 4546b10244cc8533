# make install | test | test-quick | lint
# make bench [DATA=dir] [ARGS="--only maps"]
# make train TASK=seg|occ|joint [DATA=dir] [RECIPE=name] [DEVICES=n] [ARGS="--any.cli.option value"]

PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install test test-quick lint train bench
install: $(READY)

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[scans,export,dashboard,dev]"
	$(BIN)/python -m pip install --no-deps "nuscenes-devkit>=1.2,<2"  # see pyproject.toml
	touch $@

# On the CPU alone. scripts/check_gpu.sh tests a GPU.
PYTEST := CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
test: $(READY)
	$(PYTEST)

# The networks, datasets, metrics and options, without whole runs of the commands.
test-quick: $(READY)
	$(PYTEST) tests/sparse tests/models tests/datasets tests/densify tests/cli/test_resolve.py \
		tests/training/test_loading.py tests/test_losses.py tests/test_metrics.py \
		tests/test_ray_iou.py tests/test_transforms.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# These go through the environment, so that neither make nor the shell reads what is in them.
unexport TASK DATA RECIPE DEVICES ARGS
train: export RINGVOX_TASK := $(value TASK)
train bench: export RINGVOX_DATA := $(value DATA)
train: export RINGVOX_DATA_ORIGIN := $(origin DATA)
train: export RINGVOX_RECIPE := $(value RECIPE)
train: export RINGVOX_DEVICES := $(value DEVICES)
train bench: export RINGVOX_ARGS := $(value ARGS)
train: $(READY)
	@$(BIN)/python scripts/train.py

bench: $(READY)
	@$(BIN)/python scripts/bench
