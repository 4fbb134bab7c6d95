# `make demo`, `make test` and `make test-slow` set up .venv themselves. To override what they detect:
#   PYTHON=/path/to/python    the interpreter that .venv is made from
#   CUDA_EXTRA=cuda12         or cuda13, or empty to leave the GPU alone
# `make test`, `make test-slow` and `make lint` also take:
#   TEST_EXTRAS=torch         more extras to install, separated by spaces
#   PINS=torch==2.13.0        more requirements for that install

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
# Each core has a worker. If each also had a thread for each core, they would wait for one another.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --dist worksteal

# The driver reports the newest CUDA that it runs, and it runs every older one too.
DRIVER_CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9][0-9]*\).*/\1/p')
DRIVER_EXTRA := $(shell echo $(DRIVER_CUDA) | awk '$$1 >= 13 {print "cuda13"} $$1 == 12 {print "cuda12"}')
# A CUDA build of torch pins CUDA packages, which the other extra would conflict with. This is read
# anew at each use, so that a recipe sees the torch that an earlier one installed.
TORCH_EXTRA = $(shell sed -n "s/^cuda.*= '\(1[23]\)\..*/cuda\1/p" .venv/lib/python*/site-packages/torch/version.py 2>/dev/null)
CUDA_EXTRA ?= $(if $(DRIVER_EXTRA),$(or $(TORCH_EXTRA),$(DRIVER_EXTRA)))

# A stamp's name says what was installed, so a new driver, torch, extra or pin brings a new install.
DEMO_STAMP = .venv/installed$(CUDA_EXTRA:%=+%)
TEST_STAMP := $(DEMO_STAMP)+dev
EXTRAS_STAMP := .venv/extras-$(firstword $(shell echo '$(TEST_EXTRAS) $(PINS)' | cksum))
OTHER_CUDA_STAMPS = $(filter-out .venv/installed+$(CUDA_EXTRA)$(if $(CUDA_EXTRA),%),$(wildcard .venv/installed+cuda*))

COMMA := ,
with_extras = --editable '.$(if $(strip $1),[$(subst $() ,$(COMMA),$(strip $1))])'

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
	$(PYTEST) -m 'not slow'

test-slow: $(TEST_STAMP)
	$(PYTEST) -m slow

lint: $(TEST_STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(TEST_STAMP): $(if $(TEST_EXTRAS)$(PINS),$(EXTRAS_STAMP))
$(TEST_STAMP): EXTRAS := $(TEST_EXTRAS) dev
# ml_dtypes 0.7.0 takes two seconds to import under numpy 2.4, in every process that a test starts.
$(TEST_STAMP): REQUIREMENTS := $(PINS:%='%') 'ml_dtypes!=0.7.0'
$(DEMO_STAMP) $(TEST_STAMP): pyproject.toml Makefile | $(BIN)/pip
	$(if $(filter cuda12/cuda13,$(DRIVER_EXTRA)/$(CUDA_EXTRA)),@echo "This driver cannot run CUDA 13. To use the GPU add a torch for CUDA 12: PINS=torch==2.10.0")
# Two builds of CuPy would overwrite each other's files.
	$(if $(OTHER_CUDA_STAMPS),$(BIN)/pip uninstall --quiet --yes cupy-cuda12x cupy-cuda13x && rm -f .venv/installed*)
	$(INSTALL) $(call with_extras,$(CUDA_EXTRA) $(EXTRAS)) $(REQUIREMENTS)
	@touch $(DEMO_STAMP)$(if $(EXTRAS),+dev)

# These come first, because they may bring the torch that decides CUDA_EXTRA.
$(EXTRAS_STAMP): pyproject.toml Makefile | $(BIN)/pip
	$(INSTALL) $(call with_extras,$(TEST_EXTRAS)) $(PINS:%='%')
# The tests use only dflash's models. Its exact pins, of datasets and others, serve its benchmark.
	$(if $(filter models,$(TEST_EXTRAS)),$(INSTALL) --no-deps dflash==0.1.0)
	@rm -f .venv/extras-* && touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "kdtr needs Python 3.11 or later, and '$(PYTHON)' is not that. Try: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; \
		exit 1; }
	$(PYTHON) -m venv .venv
