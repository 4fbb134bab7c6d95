# `make demo` and `make test` set up .venv themselves. To override what they detect:
#   PYTHON=/path/to/python    the interpreter that .venv is made from
#   CUDA_EXTRA=cuda12         or cuda13, or empty to leave the GPU alone
# `make test` and `make lint` also take:
#   TEST_EXTRAS=torch         more extras to install, separated by spaces
#   PINS=torch==2.13.0        more requirements for that install

PYTHON ?= python3
BIN := .venv/bin

# The driver reports the newest CUDA that it runs, and it runs every older one too.
DRIVER_CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9][0-9]*\).*/\1/p')
CUDA_EXTRA ?= $(shell echo $(DRIVER_CUDA) | awk '$$1 >= 13 {print "cuda13"} $$1 == 12 {print "cuda12"}')

# A stamp's name lists the extras that were installed, so a new driver brings a new install.
DEMO_STAMP := .venv/installed$(CUDA_EXTRA:%=+%)
TEST_STAMP := $(DEMO_STAMP)$(subst $() ,,$(TEST_EXTRAS:%=+%))+dev
OTHER_CUDA_STAMPS = $(filter-out .venv/installed+$(CUDA_EXTRA)$(if $(CUDA_EXTRA),%),$(wildcard .venv/installed+cuda*))
COMMA := ,

# The tests start hundreds of processes. Without bytecode, each would compile kdtr again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint

demo: $(DEMO_STAMP)
	$(BIN)/kdtr gen golden
ifeq ($(CUDA_EXTRA),)
	@echo "No GPU with a driver for CUDA 12 or later is in use: checking the example port instead of the kernels."
	$(BIN)/kdtr check golden --impl examples/python/port.py
else
	$(BIN)/kdtr check golden
endif

test: lint
	$(BIN)/python -m pytest -n auto --dist worksteal -m 'not slow'

test-slow: $(TEST_STAMP)
	$(BIN)/python -m pytest -n auto --dist worksteal -m slow

lint: $(TEST_STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(DEMO_STAMP): EXTRAS := $(CUDA_EXTRA:%=[%])
$(TEST_STAMP): EXTRAS := [$(subst $() ,$(COMMA),$(strip $(CUDA_EXTRA) $(TEST_EXTRAS) dev))]
# ml_dtypes 0.7.0 takes two seconds to import under numpy 2.4, in every process that a test starts.
$(TEST_STAMP): REQUIREMENTS := $(PINS:%='%') 'ml_dtypes!=0.7.0'
# The tests use only dflash's models. Its exact pins, of datasets and others, serve its benchmark.
$(TEST_STAMP): NO_DEPS := $(if $(filter models,$(TEST_EXTRAS)),dflash==0.1.0)
$(DEMO_STAMP) $(TEST_STAMP): pyproject.toml Makefile | $(BIN)/pip
# Two builds of CuPy would overwrite each other's files.
	$(if $(OTHER_CUDA_STAMPS),$(BIN)/pip uninstall --quiet --yes cupy-cuda12x cupy-cuda13x && rm -f .venv/installed*)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.$(EXTRAS)' $(REQUIREMENTS)
	$(if $(NO_DEPS),$(BIN)/pip install --quiet --disable-pip-version-check --no-deps $(NO_DEPS))
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "kdtr needs Python 3.11 or later, and '$(PYTHON)' is not that. Try: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; \
		exit 1; }
	$(PYTHON) -m venv .venv
