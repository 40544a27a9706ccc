PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --dist worksteal
CHECK_RECIPES := import json; \
	urls = [json.loads(line)["url"] for line in open("output/recipes.jsonl", "rb")]; \
	assert sorted(int(url.split("/")[-1]) for url in urls) == list(range(1, 13)), urls

.PHONY: demo demo-fleet test test-wheel lint bench twins

demo: $(VENV)/.installed
	cd example_project && $(BIN)/scrapy crawl recipes

demo-fleet: $(VENV)/.installed
	cd example_project && $(BIN)/python fleet.py

bench: $(VENV)/.installed
	$(BIN)/python -m pip install -q -e ".[bench]"
	$(BIN)/python -m benchmarks

twins: $(VENV)/.installed
	$(BIN)/python -m benchmarks.twins

# Every test on the asyncio reactor, then those that run on it again on the default one.
test: $(VENV)/.installed
	$(PYTEST) --reactor=asyncio
	$(PYTEST) --reactor=default -m reactor

# The wheel alone, with no extras and away from the checkout, runs a copy of the example project.
test-wheel:
	@set -eu; unset PYTHONPATH; away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; \
	$(PYTHON) -m venv "$$away/venv"; \
	"$$away/venv/bin/pip" wheel -q --no-deps -w "$$away" .; \
	"$$away/venv/bin/pip" install -q "$$away"/*.whl; \
	cp -R example_project "$$away"; cd "$$away/example_project"; rm -rf output; \
	../venv/bin/scrapy crawl recipes -s DEMO_SITE_RECIPES=12 -L WARNING; \
	../venv/bin/python -c '$(CHECK_RECIPES)'; \
	../venv/bin/scrapy polite explain http://127.0.0.1/ >/dev/null; \
	echo "The wheel crawled all 12 recipes."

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
