PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: serve test lint bench soak clients comply constraints

# Pass options in ARGS, as in: make serve ARGS="--port 8080"
serve: $(VENV)/.serve
	$(BIN)/sideband serve $(ARGS)

# Two test processes that each spin up a thread per core would starve one another.
test: $(VENV)/.test
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.test
	$(BIN)/python -m benchmarks.soak $(ARGS)

clients: $(VENV)/.test
	$(BIN)/python -m tests.clients $(ARGS)

comply: $(VENV)/.test
	$(BIN)/python -m tests.comply $(ARGS)

# Pins the newest versions that pyproject.toml allows.
constraints:
	$(PYTHON) -m venv --clear .cache/pins
	.cache/pins/bin/pip install --quiet --editable '.[test]'
	.cache/pins/bin/pip freeze --exclude-editable > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.serve: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/.test: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[test]'
	touch $@ $(VENV)/.serve
