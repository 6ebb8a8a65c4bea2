PYTHON ?= python3
BIN := .venv/bin

# Python then compiles only the modules that get imported, and each of them once.
export PIP_COMPILE := false
unexport PYTHONDONTWRITEBYTECODE

.PHONY: api demo test

# Trains on handwritten digits with NumPy arrays, then times one workload of each layer.
demo: .venv/installed-demo
	$(BIN)/python examples/digits.py
	$(BIN)/eaves bench --device numpy --peers numpy softmax-attention lrn-alexnet-1 bn-resnet-56 rowconv-speech

# The API reference, as a site in build/api.
api: .venv/installed-docs
	$(BIN)/pdoc --docformat google --no-show-source --output-directory build/api eaves eaves.nn eaves.distributed eaves.compat

# The workers share the cores, so their idle OpenMP threads must sleep. The references make many large temporary
# arrays, so malloc keeps freed memory.
test: export OMP_WAIT_POLICY := passive
test: export GLIBC_TUNABLES := glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=536870912
test: .venv/installed-test
	$(BIN)/pytest -n auto --dist worksteal

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The PyTorch that the tests are known to pass on.
.venv/installed-test: PINS := torch==2.14.1 torchvision==0.29.1

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]' $(PINS)
	touch $@
