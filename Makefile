PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
COMPONENTS := protocol frontend router worker deploy bench

.PHONY: serve tools test test-slow soak upgrade-check gpu-check lint types docs

serve: $(INSTALLED)
	@exec $(BIN)/tokenyard serve $(ARGS)

# The programs without which the tests of the manifests, the pages, real clients and several hosts are skipped.
tools:
	.ci/install-tools

# Two processes take the files in turn; ARGS="-n 8" starts more. Idle threads must not spin on each other's cores, and
# the many processes that tests start should find their bytecode cached.
PYTEST = OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= \
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder --max-worker-restart 0

test: $(INSTALLED)
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(INSTALLED)
	$(PYTEST) -m slow $(ARGS)

# Three parts of ten minutes each. SOAK_SEED picks other requests and faults, and SOAK_REQUESTS makes the first two go on
# until they have had so many. The soak has time limits of its own, so pytest's is off.
soak: $(INSTALLED)
	SOAK_SECONDS=600 $(BIN)/pytest -s -o faulthandler_timeout=0 -m slow tests/soak $(ARGS)

# The previous release, from git's history, against this one. docs/compatibility.md says what is checked.
upgrade-check: $(INSTALLED)
	$(BIN)/pytest -o python_files='check_*.py' tests/upgrade $(ARGS)

# Installs nothing: the environment if there is one, or else $(PYTHON), is shown the checkout through a link.
# PART is all, or any of kernels, products, engine and the parts in docs/gpu-check.md. Each is stopped before 8 minutes.
PARTS = $(or $(PART),all)
SPEED_PARTS = $(filter-out kernels products engine,$(PARTS))
KERNEL_TESTS = tests/worker/ops/cuda/test_kernels.py tests/worker/ops/cuda/test_sample.py
PRODUCT_TESTS = tests/worker/ops/cuda/test_products.py
GPU_TESTS = timeout --foreground --signal=INT --kill-after=10 460 $(PYTHON) -m pytest -m gpu $(ARGS)
gpu-check: PYTHON := $(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON))
gpu-check:
	@path=$$(mktemp -d) && trap 'rm -r "$$path"' EXIT && ln -s "$(CURDIR)" "$$path/tokenyard"; \
	export PYTHONPATH="$$path$${PYTHONPATH:+:$$PYTHONPATH}" PYTHONUNBUFFERED=1; \
	failed=0; \
	$(if $(filter all kernels,$(PARTS)),$(GPU_TESTS) $(KERNEL_TESTS) || failed=1;) \
	$(if $(filter all products,$(PARTS)),$(GPU_TESTS) $(PRODUCT_TESTS) || failed=1;) \
	$(if $(filter all engine,$(PARTS)),$(GPU_TESTS) tests/worker/ops/cuda $(addprefix --ignore=,$(KERNEL_TESTS) $(PRODUCT_TESTS)) || failed=1;) \
	$(if $(SPEED_PARTS),$(PYTHON) -m tokenyard.bench.gpu $(SPEED_PARTS) || failed=1;) \
	exit $$failed

# Rewrites the generated tables in docs/ from the code.
docs: $(INSTALLED)
	$(BIN)/python -m tests.reference_tables

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy has to see the components under their import name, so it is shown the checkout through a link.
types: $(INSTALLED)
	@mkdir -p .venv/typed && ln -sfn "$(CURDIR)" .venv/typed/tokenyard
	MYPYPATH=.venv/typed $(BIN)/mypy --strict $(COMPONENTS:%=-p tokenyard.%)

# The tests read trl's chat templates and never import it, so it comes without its training libraries.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	$(BIN)/pip install --constraint constraints.txt --no-deps trl
	@touch $@
