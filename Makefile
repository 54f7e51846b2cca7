PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PEERS := .venv-peers
LOWEST := .venv-lowest

.PHONY: demo docs test test-accuracy test-lowest test-matrix test-gpu benchmark benchmark-accuracy benchmark-chat benchmark-gpu lint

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
	$(LOWEST)/bin/python -m pytest -q -n auto --maxprocesses 4

test-matrix: $(READY)
	$(BIN)/python -m pytest -q -m matrix

test-gpu: $(READY)
	$(BIN)/python -m pytest -q -m gpu -n auto --maxprocesses 4

benchmark: $(READY) $(PEERS)/.ready
	$(BIN)/python benchmarks/speed.py $(DATA) --peers $(PEERS)/bin/python $(FLAGS)

benchmark-accuracy: $(READY)
	PYTHONPATH=benchmarks $(BIN)/python -m accuracy $(DATA)

benchmark-chat: $(READY)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[chat-benchmark]'
	PYTHONPATH=benchmarks $(BIN)/python -m chat $(DATA)

benchmark-gpu: $(READY)
	$(BIN)/python benchmarks/gpu.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev,docs]'
	touch $@

# Each package that pyproject.toml gives a lower bound is installed at that bound.
$(LOWEST)/.ready: pyproject.toml
	$(PYTHON) -m venv $(LOWEST)
	grep -v '^requires' $< | grep -oE '[A-Za-z0-9_-]+>=[0-9.]+' | sed 's/>=/==/' > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/python -m pip install --quiet -c $(LOWEST)/constraints.txt -e '.[dev]'
	touch $@

$(PEERS)/.ready: benchmarks/peers.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet -r benchmarks/peers.txt
	touch $@
