MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
ARGS ?=

BIN := $(CURDIR)/.venv/bin
INSTALLED := .venv/installed
SOURCES := __init__.py __main__.py common engine transfer prefill decode router deploy $(wildcard benchmarks)
# mypy takes a package's name from its folder, which a clone may have named anything.
LINKS := .venv/links

.PHONY: serve test lint install

serve: $(INSTALLED)
	"$(BIN)/twostroke" up --model "$(MODEL)" $(ARGS)

test: $(INSTALLED)
	"$(BIN)/pytest" $(ARGS)

lint: $(INSTALLED)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	mkdir -p $(LINKS) && ln -sfn "$(CURDIR)" $(LINKS)/twostroke
	cd $(LINKS) && "$(BIN)/mypy" --config-file twostroke/pyproject.toml $(addprefix twostroke/,$(SOURCES))
	"$(BIN)/lint-imports" --no-logo

install: $(INSTALLED)

# Without an NVIDIA GPU, torch is pinned to the release that the CPU path is tested with. A CPU build of it
# brings no Triton, whose interpreter runs the kernel tests, so that is pinned too.
$(INSTALLED): pyproject.toml
	test -x "$(BIN)/python" || $(PYTHON) -m venv .venv
ifeq ($(wildcard /dev/nvidiactl),)
	"$(BIN)/pip" install torch==2.13.0
	"$(BIN)/pip" show --quiet triton 2>/dev/null || "$(BIN)/pip" install triton==3.7.1
endif
	"$(BIN)/pip" install --editable ".[dev]"
	touch $@
