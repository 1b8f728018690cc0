MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
ARGS ?=

BIN := $(CURDIR)/.venv/bin
INSTALLED := .venv/installed
TRANSPORTS := .venv/transports
KUBERNETES := .venv/tools/kubernetes/installed
OTEL_TUI := .venv/tools/otel-tui/installed
VALKEY := .venv/tools/valkey/installed
SOURCES := __init__.py __main__.py common engine transfer prefill decode router deploy $(wildcard benchmarks)
# mypy takes a package's name from its folder, which a clone may have named anything.
LINKS := .venv/links
# The tests of one file share its servers. Many tests wait for a time-out, so three processes keep two cores busy.
# GPU tests measure the GPU's memory, so with a GPU the tests run in one process.
PARALLEL := $(if $(wildcard /dev/nvidiactl),,--numprocesses 3 --dist loadfile --no-loadscope-reorder)

.PHONY: serve test test-system sanitize lint manifests clients install tools system-packages check-constraints

serve: $(INSTALLED)
	"$(BIN)/twostroke" up --model "$(MODEL)" $(ARGS)

# The tests start hundreds of processes, which without cached bytecode would each compile the source.
RUN_TESTS := env -u PYTHONDONTWRITEBYTECODE "$(BIN)/pytest" $(PARALLEL)

# Runs the tests that need only Python. `make test ARGS='-m slow'` runs the slowest of them, which it leaves out.
test: $(INSTALLED)
	$(RUN_TESTS) -m "not system and not slow" $(ARGS)

# Runs the tests that need root, micromamba's tools, system packages, or Mooncake and NIXL, and the slow ones.
test-system: $(TRANSPORTS) tools
	$(RUN_TESTS) -m "system or slow" $(ARGS)

# With a GPU every test in these files runs on it. Without torch's cache each tensor is an allocation of its own,
# so that an access beyond it shows. The libraries probe the driver with calls that fail, which is no fault.
# Only our own kernels are checked, whose names start with an underscore and a small letter.
# racecheck aborts in cuBLAS's kernels for Hopper, even in a program that has no other, so it skips their tests.
# Under a sanitizer the tests' tensors are never freed, about 110 GB in all, so the tests run in parts.
SANITIZERS ?= memcheck racecheck synccheck
SANITIZER_PARTS ?= 4
PYTEST ?= "$(BIN)/pytest"
sanitize: $(if $(filter file,$(origin PYTEST)),$(INSTALLED))
	@test -e /dev/nvidiactl || { echo "make sanitize needs an NVIDIA GPU" >&2; exit 1; }
	@command -v compute-sanitizer >/dev/null || { echo "make sanitize needs CUDA's compute-sanitizer on the PATH" >&2; exit 1; }
	failed=; work=$$(mktemp -d); trap 'rm -r "$$work"' EXIT; for tool in $(SANITIZERS); do \
		options='--error-exitcode 1' chosen= judge=true; \
		test $$tool != racecheck || \
			options="--print-limit 0 --log-file $$work/log" chosen='not libraries' judge='$(PYTHON) tests/support/gpu/racecheck_log.py'; \
		$(PYTEST) tests/engine/kernels/test_*kernels.py -m "$$chosen" $(ARGS) --collect-only --verbosity=-1 >"$$work/all" || \
			{ cat "$$work/all" >&2; exit 1; }; \
		grep '^tests/.*::' "$$work/all" | split --elide-empty-files --number r/$(SANITIZER_PARTS) - "$$work/$$tool."; \
		for part in "$$work/$$tool".*; do \
			rm -f "$$work/log"; \
			SANITIZER=$$tool PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool $$options --report-api-errors no \
				--kernel-name 'regex=^_[a-z]' --target-processes application-only --launch-timeout 120 \
				$(PYTEST) --timeout 0 "@$$part" $(ARGS) || failed="$$failed $$tool"; \
			$$judge "$$work/log" || failed="$$failed $$tool"; \
		done; \
	done; test -z "$$failed" || { echo "Not clean:$$failed" >&2; exit 1; }

lint: $(INSTALLED)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	mkdir -p $(LINKS) && ln -sfn "$(CURDIR)" $(LINKS)/twostroke
	cd $(LINKS) && "$(BIN)/mypy" --config-file twostroke/pyproject.toml $(addprefix twostroke/,$(SOURCES))
	"$(BIN)/lint-imports" --no-logo

clients: $(INSTALLED)
	"$(BIN)/python" -m benchmarks.clients --model "$(MODEL)" $(ARGS)

install: $(INSTALLED)

# Installs what the system tests need besides pip's packages. CI does this beside `make test`.
tools: system-packages

# With an NVIDIA GPU, pip takes the newest torch that pyproject.toml allows. Without one, the release is CPU_TORCH.
CPU_TORCH ?= 2.13.0
# The tests read the models' chat templates from trl's files. They never import it, so they need none of its dependencies.
TRL := trl==1.21.0
$(INSTALLED): pyproject.toml
	test -x "$(BIN)/python" || $(PYTHON) -m venv .venv
ifeq ($(wildcard /dev/nvidiactl),)
	"$(BIN)/pip" install torch==$(CPU_TORCH)
endif
	"$(BIN)/pip" install --editable ".[dev]"
	"$(BIN)/pip" install --no-deps $(TRL)
	touch $@

# Installs Mooncake and NIXL, in the build for this machine's torch.
$(TRANSPORTS): $(INSTALLED) $(wildcard constraints/*.txt)
	variant=$$("$(BIN)/python" -c 'import torch; print("cu" + torch.version.cuda[:2] if torch.cuda.is_available() else "cpu")') && \
	"$(BIN)/pip" install --constraint "constraints/$$variant.txt" --editable ".[mooncake-$$variant,nixl-$$variant]"
	touch $@

# Installs a Kubernetes control plane, kubectl, Helm and Prometheus.
tools manifests: $(KUBERNETES)
$(KUBERNETES): | $(INSTALLED)
	@command -v micromamba >/dev/null || { echo "The Kubernetes tests need micromamba on the PATH" >&2; exit 1; }
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" --override-channels --channel conda-forge \
		kubernetes-server=1.34 kubernetes-client=1.34 etcd kubernetes-helm=4 prometheus
	touch $@

# Installs otel-tui, an independent OTLP receiver for the tracing tests.
tools: $(OTEL_TUI)
$(OTEL_TUI): | $(KUBERNETES)
	@command -v micromamba >/dev/null || { echo "The trace tests need micromamba on the PATH" >&2; exit 1; }
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" --override-channels --channel conda-forge otel-tui=0.7.1
	touch $@

# Installs Valkey, for the tests of HiCache's Redis back end.
tools: $(VALKEY)
$(VALKEY): | $(KUBERNETES)
	@command -v micromamba >/dev/null || { echo "The HiCache tests need micromamba on the PATH" >&2; exit 1; }
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" --override-channels --channel conda-forge valkey-server
	touch $@

manifests:
	cd deploy/kubernetes && "$(CURDIR)/$(dir $(KUBERNETES))bin/helm" template twostroke chart \
		--values manifests-values.yaml > manifests.yaml

# Checks that pip can resolve each file in constraints/ without replacing torch.
check-constraints: $(INSTALLED)
	@for variant in $(basename $(notdir $(wildcard constraints/*.txt))); do \
		plan=$$("$(BIN)/pip" install --dry-run --no-build-isolation --constraint "constraints/$$variant.txt" ".[mooncake-$$variant,nixl-$$variant]") || exit 1; \
		echo "$$plan" | grep '^Would install' | grep -v ' torch-' || { echo "$$variant would replace torch" >&2; exit 1; }; \
	done

# Mooncake links these libraries, and the system tests run these commands. They are outside .venv, so
# make looks for them every time.
system-packages:
	@PATH="$$PATH:/usr/sbin:/sbin"; missing=; \
	for pair in libibverbs.so.1=libibverbs1 libmlx5.so.1=ibverbs-providers libnuma.so.1=libnuma1 libcurl.so.4=libcurl4; do \
		ldconfig -p | grep -qF "$${pair%=*} " || missing="$$missing $${pair#*=}"; \
	done; \
	for pair in cc=gcc git=git openssl=openssl ip=iproute2 nsenter=util-linux mount=mount promtool=prometheus chromium=chromium tmux=tmux; do \
		command -v "$${pair%=*}" >/dev/null || missing="$$missing $${pair#*=}"; \
	done; \
	test -z "$$missing" || { apt-get update && apt-get install --yes --no-install-recommends $$missing; } || \
		{ echo "The system tests need these packages:$$missing" >&2; exit 1; }
