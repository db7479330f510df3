PYTHON ?= python3
OUT ?= out
BIN := .venv/bin
TL3 := .venv/transformer-lens-3

.PHONY: study test test-tl3 lint docs

study: .venv/installed
	$(BIN)/anchor-hooks study --out "$(OUT)"

test: .venv/installed
	$(BIN)/pytest $(ARGS)

# TransformerLens 3 goes in a folder of its own, ahead of 4 on the path, so the two share everything else.
test-tl3: $(TL3)/installed
	PYTHONPATH="$(CURDIR)/$(TL3)" $(BIN)/pytest -p no:cacheprovider $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/installed
	$(BIN)/mkdocs build --strict

.venv/installed: pyproject.toml .ci/requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -r .ci/requirements.txt -e .
	touch $@

$(TL3)/installed: .venv/installed
	$(BIN)/pip install --quiet --no-compile --upgrade --no-deps --target $(TL3) transformer-lens==3.9.0 better-abc==0.0.3
	touch $@
