PYTHON ?= $(shell command -v python3.15 || echo python3)
BIN := .venv/bin
PYTEST_FLAGS ?=

.PHONY: quickstart test test-quick lint install constraints docs

quickstart: install
	$(BIN)/botpot run jobs/quickstart.toml

test: install
	$(BIN)/pytest -n 3 --dist worksteal $(PYTEST_FLAGS)

test-quick: install
	$(BIN)/pytest -n 2 --dist worksteal -m 'not slow' tests/unit botpot $(PYTEST_FLAGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "botpot needs Python 3.15" or 0)'
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q botpot
	touch $@

constraints: install
	$(BIN)/uv pip compile --quiet --universal --upgrade --no-header --no-annotate \
		--extra dev --output-file constraints.txt pyproject.toml

docs: install
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict
