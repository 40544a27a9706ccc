PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# The tests mostly wait, so more of them run at once than there are cores.
PYTEST := $(BIN)/python -m pytest -q -n 4 --dist worksteal

.PHONY: demo demo-fleet test lint bench

demo: $(VENV)/.installed
	cd example_project && $(BIN)/scrapy crawl recipes

demo-fleet: $(VENV)/.installed
	cd example_project && $(BIN)/python fleet.py

bench: $(VENV)/.installed
	$(BIN)/python -m pip install -q -e ".[bench]"
	$(BIN)/python -m benchmarks

# Every test on the asyncio reactor, then those that run on it again on the default one.
test: $(VENV)/.installed
	$(PYTEST) --reactor=asyncio
	$(PYTEST) --reactor=default -m reactor

lint: $(VENV)/.installed
	$(BIN)/python -m pip install -q -e ".[lint]"
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e ".[test]" $(if $(PINS),"$(PINS)")
	touch $@
