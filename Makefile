PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PEERS := .venv-peers
LOWEST := .venv-lowest
# uv takes half of pip's time for torch's 7 GB, and the environments share its files.
CREATE = $(PYTHON) -m venv --clear $(@D) && $(@D)/bin/python -m pip install --quiet uv
INSTALL := python -m uv pip install --quiet --compile-bytecode

.PHONY: demo docs test test-accuracy test-slow test-lowest test-matrix test-gpu benchmark benchmark-accuracy benchmark-chat benchmark-gpu lint

demo: $(READY)
	$(BIN)/python examples/demo.py

# mkdocstrings formats signatures with the ruff that it finds on the path.
docs: $(READY)
	PATH="$(CURDIR)/$(BIN):$$PATH" mkdocs build --strict

test: $(READY)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4

test-accuracy: $(READY)
	PYTHONPATH=benchmarks $(BIN)/python -m accuracy.quick

test-lowest: $(LOWEST)/.ready
	$(LOWEST)/bin/python -m pytest -q -m 'not matrix' -n auto --maxprocesses 4

test-slow: $(READY)
	$(BIN)/python -m pytest -q -m slow -n auto --maxprocesses 4

test-matrix: $(READY)
	$(BIN)/python -m pytest -q -m matrix

test-gpu: $(READY)
	$(BIN)/python -m pytest -q -m gpu -n auto --maxprocesses 4

benchmark: $(READY) $(PEERS)/.ready
	$(BIN)/python benchmarks/speed.py $(DATA) --peers $(PEERS)/bin/python $(FLAGS)

benchmark-accuracy: $(READY)
	PYTHONPATH=benchmarks $(BIN)/python -m accuracy $(DATA)

benchmark-chat: $(READY)
	$(BIN)/$(INSTALL) -c constraints.txt -e '.[chat-benchmark]'
	PYTHONPATH=benchmarks $(BIN)/python -m chat $(DATA)

benchmark-gpu: $(READY)
	$(BIN)/python benchmarks/gpu.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): pyproject.toml constraints.txt
	$(CREATE)
	$(BIN)/$(INSTALL) -c constraints.txt -e '.[dev,docs]'
	$(BIN)/python -m compileall -q hf_incremental
	touch $@

# Each package that pyproject.toml gives a lower bound is installed at that bound.
$(LOWEST)/.ready: pyproject.toml
	$(CREATE)
	grep -v '^requires' $< | grep -oE '[A-Za-z0-9_-]+>=[0-9.]+' | sed 's/>=/==/' > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/$(INSTALL) -c $(LOWEST)/constraints.txt -e '.[dev]'
	touch $@

$(PEERS)/.ready: benchmarks/peers.txt
	$(CREATE)
	$(PEERS)/bin/$(INSTALL) -r benchmarks/peers.txt
	touch $@
