PYTHON ?= python3
CUDA ?= cu126
# `make multigpu VENV=.venv-gpu` uses the environment that `make venv-gpu` builds.
VENV ?= .venv
# More arguments for pytest, as in `make multigpu ARGS="-k kto"`.
ARGS ?=
WORKERS := -n auto --maxprocesses 8 --dist worksteal

.PHONY: multigpu multigpu-spawn multigpu-formers test lint venv venv-gpu constraints

multigpu: $(VENV)/.built
	@# Where PYTHONDONTWRITEBYTECODE is set, each rank would compile what it imports.
	$(VENV)/bin/python -m compileall -q harness cases
	$(VENV)/bin/pytest -m multigpu $(WORKERS) cases $(ARGS)

# Some real cases, with their ranks started the way that GPUs need.
multigpu-spawn: $(VENV)/.built
	$(VENV)/bin/pytest --multigpu-start=spawn 'cases/kto/test_trainer.py::test_kto[tp2-sp-dense]' \
		'cases/llama_pir_sp/test_llama.py::test_llama[tp2-sp-pir]' $(ARGS)

multigpu-formers: .venv-formers/.built
	.venv-formers/bin/pytest -m multigpu $(WORKERS) cases/formers $(ARGS)

test: $(VENV)/.built
	$(VENV)/bin/pytest $(WORKERS) tests $(ARGS)

lint: $(VENV)/.built
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

venv: .venv/.built

venv-gpu: .venv-gpu/.built

# Without compiled bytecode, importing PaddleNLP takes three times as long.
define install
	$(PYTHON) -c 'import sys; sys.exit(0 if (3, 10) <= sys.version_info < (3, 13) else "PaddleNLP needs Python 3.10 to 3.12: set PYTHON")'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --constraint $(1) uv
	$(@D)/bin/uv pip install --quiet --compile-bytecode --python $(@D) --constraint $(1) --editable '.[$(2)]'
endef

.venv/.built: pyproject.toml ci/constraints.txt
	$(call install,ci/constraints.txt,cpu$(comma)dev)
	touch $@

# Only Paddle's own index has paddlepaddle-gpu 3.x. It owns the same files as the CPU build, so it gets its own folder.
.venv-gpu/.built: pyproject.toml ci/constraints.txt
	$(call install,ci/constraints.txt,paddlenlp$(comma)dev)
	$(@D)/bin/pip install --constraint ci/constraints.txt 'paddlepaddle-gpu>=3.3,<3.4' \
		--extra-index-url https://www.paddlepaddle.org.cn/packages/stable/$(CUDA)/
	touch $@

# PaddleFormers and PaddleNLP need different releases of tokenizers.
.venv-formers/.built: pyproject.toml ci/constraints-formers.txt
	$(call install,ci/constraints-formers.txt,formers-cpu)
	touch $@

constraints: $(VENV)/.built
	echo uv | $(VENV)/bin/uv pip compile - pyproject.toml --extra cpu --extra dev --universal --python-version 3.10 \
		--quiet --no-header --no-annotate --output-file ci/constraints.txt
	echo uv | $(VENV)/bin/uv pip compile - pyproject.toml --extra formers-cpu --universal --python-version 3.10 \
		--quiet --no-header --no-annotate --output-file ci/constraints-formers.txt

comma := ,
