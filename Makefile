# Needs only Python 3.11 or newer and make. Each target sets up the virtual environment that it uses.
#   make test EXTRAS=models,cuda    on a machine with an NVIDIA GPU (or models,tpu on a TPU host)
#   make test PYTHON=python3.12     with another Python than the newest one found

EXTRAS ?= models
VENV ?= .venv
JAX ?=
PYTEST_ARGS ?=
NOTEBOOK_ARGS ?=
SHARD ?= 1/1
RESUME ?=
# Test workers. They can share a GPU, but only one process can hold a TPU.
WORKERS ?= $(if $(findstring tpu,$(EXTRAS)),0,auto)

# pip compiles no bytecode below, so Python must keep that of the modules that it imports.
unexport PYTHONDONTWRITEBYTECODE

# $(call find_python,VERSIONS): the first of these, on PATH or under pyenv, that can make an environment.
find_python = $(shell for v in $(1); do \
	for p in python$$v "$${PYENV_ROOT:-$$HOME/.pyenv}"/versions/$$v.*/bin/python python3; do \
		"$$p" -c "import ensurepip, sys; assert sys.version.startswith('$$v.'); print(sys.executable)" \
			2>/dev/null && exit; \
	done; done)

# The versions that jaxlib has wheels for, newest first.
VERSIONS ?= 3.14 3.13 3.12 3.11
ifndef PYTHON
PYTHON := $(call find_python,$(VERSIONS))
endif

PIN := $(if $(JAX),==$(JAX))
# The compilers work only with a jax of their own release, and can come out later than it.
COMPILER_JAX := $(or $(JAX),0.12.1)
INSTALLED := $(VENV)/installed-$(EXTRAS)$(JAX)
PINNED_VENV := $(VENV)-gpu-compiler$(JAX)
TPU_VENV := $(VENV)-tpu-compiler
DOCS_VENV := $(VENV)-docs
TEST := -m pytest -n $(WORKERS) --maxprocesses 16 --dist worksteal
SUITES = $(VENV)/bin/python -m tests.tiers.suites --shard $(SHARD) $(if $(RESUME),--resume)

# $(call environment,FOLDER,PIP ARGUMENTS,VARIABLES)
define environment
	@test -n "$(PYTHON)" || { echo "No Python among $(VERSIONS) with the venv module; pass PYTHON=..." >&2; exit 1; }
	"$(PYTHON)" -m venv $(1)
	$(1)/bin/python -m pip install --quiet "pip>=25.1"
	$(3) $(1)/bin/python -m pip install --quiet --no-compile $(2)
	@touch $@
endef

.PHONY: demo test test-ci test-rest test-all check sanitize bench notebooks lint docs gaps install-check install
.PHONY: newest-python pinned-python tpu-python python clean

demo: $(INSTALLED)
	$(VENV)/bin/jaxops generate --max-new-tokens 64 \
		"What is the capital of France?" \
		"Write a Python function that reverses a string." \
		"In two sentences, explain why a library lends books instead of selling them."

test: $(INSTALLED)
	$(VENV)/bin/python $(TEST) --tier test $(PYTEST_ARGS)

test-ci test-rest test-all: test-%: $(INSTALLED)
	$(SUITES) --tier $* $(PYTEST_ARGS)

check: $(INSTALLED)
	$(VENV)/bin/jaxops check

sanitize: $(INSTALLED)
	.ci/sanitize $(VENV)/bin/python -n $(WORKERS) --maxprocesses 16 $(PYTEST_ARGS)

bench: $(INSTALLED)
	$(VENV)/bin/jaxops bench

notebooks: $(VENV)/notebooks-installed
	$(VENV)/bin/python .ci/run_notebooks.py $(NOTEBOOK_ARGS)

lint: $(INSTALLED)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

docs: $(DOCS_VENV)/installed
	$(DOCS_VENV)/bin/mkdocs build --strict

gaps: $(PINNED_VENV)/installed $(TPU_VENV)/installed
	JAX_PLATFORMS=cpu $(PINNED_VENV)/bin/python -m tests.gaps.gpu
	tests/compile/tpu-offline.sh $(TPU_VENV)/bin/python -m tests.gaps.tpu v5e

install-check: $(INSTALLED)
	$(VENV)/bin/python .ci/check_installs.py "$(call find_python,$(lastword $(VERSIONS)))"

install: $(INSTALLED)

# Each of these sets an environment up, and prints the command that starts its Python.
newest-python: $(INSTALLED)
	@echo $(VENV)/bin/python

pinned-python: $(PINNED_VENV)/installed
	@echo $(PINNED_VENV)/bin/python

# libtpu has an environment of its own, and that is only ever started through tpu-offline.sh.
tpu-python: $(TPU_VENV)/installed
	@echo tests/compile/tpu-offline.sh $(TPU_VENV)/bin/python

python:
	@echo "$(PYTHON)"

clean:
	rm -rf .venv .venv-* .test-all build dist site *.egg-info jaxops/_cpu/*.so

$(INSTALLED): pyproject.toml setup.py $(wildcard jaxops/_cpu/native/*)
	$(call environment,$(VENV),"jax$(PIN)" --editable ".[$(EXTRAS)]" --group dev)

# The checkout's one build of the CPU kernels serves every environment, so these get no C++ compiler.
NO_BUILD := CC=false CXX=false

$(VENV)/notebooks-installed: $(INSTALLED)
	$(NO_BUILD) $(VENV)/bin/python -m pip install --quiet --no-compile "jax$(PIN)" --editable ".[$(EXTRAS),notebooks]"
	@touch $@

$(PINNED_VENV)/installed: pyproject.toml
	$(call environment,$(PINNED_VENV),"jax[cuda13-local]==$(COMPILER_JAX)" --editable ".[models]" --group pinned,$(NO_BUILD))

$(TPU_VENV)/installed: pyproject.toml
	$(call environment,$(TPU_VENV),chex "jax[tpu]==$(COMPILER_JAX)" --group test)

$(DOCS_VENV)/installed: pyproject.toml
	$(call environment,$(DOCS_VENV),--group docs)
