PYTHON ?= python3
BIN := .venv/bin
# Two test processes, with one thread each, so that they do not compete for cores.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: install compiled demo test test-quick lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,ray,server]'
	touch $@

demo: install
	mkdir -p build
	$(BIN)/python -c "from sklearn.datasets import load_breast_cancer as load; \
	load(as_frame=True).frame.to_csv('build/breast-cancer.csv', index=False)"
	$(BIN)/hpo run sweeps/demo.yaml

# Tests start hundreds of processes, each of which would compile the source again if Python may not cache it.
compiled: install
	$(BIN)/python -m compileall -q hpo trainers

test: compiled
	$(PYTEST)

test-quick: compiled
	$(PYTEST) -m "not slow"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
