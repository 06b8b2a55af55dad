PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-quick lint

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

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-quick: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
