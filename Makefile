PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: api demo test test-quick lint format stress bench evidence test-axolotl test-pretrainers test-oldest test-oldest-trl test-deepspeed-0.19.6 test-numpy-1.26

# torch goes first, so that no other package picks another build of it.
$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/python -m compileall -q curriculum_sampler tests
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-quick: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 -m "not slow" tests/unit

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

api: $(READY)
	$(BIN)/python tests/api_page.py
	$(BIN)/python tests/compatibility_page.py

stress: $(READY)
	STRESS=1 $(BIN)/python -m pytest --numprocesses 2 $(addprefix tests/integration/test_,crashes.py mutations.py sequences.py) tests/unit/test_any_run.py tests/unit/test_plan_is_delivered.py tests/unit/test_clock.py tests/unit/test_repairs.py tests/unit/order/results

# For 10^8 and 10^9 samples: make bench ARGS=--large
bench: $(READY)
	$(PIP) grain
	$(BIN)/python benchmarks/sampler.py $(ARGS)
	$(BIN)/python benchmarks/beside_grain.py
	$(BIN)/python benchmarks/budget.py $(ARGS)
	$(BIN)/python benchmarks/feedback.py
	$(BIN)/python benchmarks/results.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/slow_spots.py
	$(BIN)/python benchmarks/repairs.py
	$(BIN)/python benchmarks/weights.py $(ARGS)
	$(BIN)/python benchmarks/analyzer.py $(ARGS)
	$(BIN)/python benchmarks/reading.py
	$(BIN)/python benchmarks/windows.py
	$(BIN)/python benchmarks/storage.py

# Delete .venv/evidence to start over.
evidence: $(READY)
	$(PIP) scikit-learn
	$(BIN)/python benchmarks/evidence.py .venv/evidence
	$(BIN)/python benchmarks/results_evidence.py .venv/evidence
	$(BIN)/python benchmarks/weights_evidence.py
	$(BIN)/python benchmarks/documents_evidence.py

# Axolotl pins its own Transformers, so it has an environment of its own, of about 3 GB.
# The newest release needs PYTHON=python3.12 or later. For the floor: make test-axolotl AXOLOTL_RELEASE=0.19.0
AXOLOTL_RELEASE ?= 0.21.0
AXOLOTL_PINS := tests/with_axolotl/$(AXOLOTL_RELEASE)
AXOLOTL ?= .venv-axolotl-$(AXOLOTL_RELEASE)
$(AXOLOTL)/.ready: $(AXOLOTL_PINS)/requirements.txt $(AXOLOTL_PINS)/requirements-no-deps.txt
	test -x $(AXOLOTL)/bin/python || $(PYTHON) -m venv $(AXOLOTL)
	$(AXOLOTL)/bin/python -m pip install --quiet --constraint constraints.txt torch
	$(AXOLOTL)/bin/python -m pip install --quiet --requirement $(AXOLOTL_PINS)/requirements.txt --editable .
	$(AXOLOTL)/bin/python -m pip install --quiet --no-deps --requirement $(AXOLOTL_PINS)/requirements-no-deps.txt
	touch $@

test-axolotl: $(AXOLOTL)/.ready
	$(AXOLOTL)/bin/python -m pytest --confcutdir tests/with_axolotl tests/with_axolotl

# torchtitan 0.4 needs torch 2.15.
PRETRAINERS ?= .venv-pretrainers
$(PRETRAINERS)/.ready: tests/with_pretrainers/requirements.txt
	test -x $(PRETRAINERS)/bin/python || $(PYTHON) -m venv $(PRETRAINERS)
	$(PRETRAINERS)/bin/python -m pip install --quiet --constraint constraints.txt torch
	$(PRETRAINERS)/bin/python -m pip install --quiet --requirement $< --editable .
	$(PRETRAINERS)/bin/python -m pip install --quiet --no-deps torchtitan==0.3.0
	touch $@

test-pretrainers: $(PRETRAINERS)/.ready
	$(PRETRAINERS)/bin/python -m pytest --confcutdir tests/with_pretrainers tests/with_pretrainers

# These put older releases in front of the installed ones. The floors are also in integrations/common/floors.py.
OLDEST := accelerate==1.9.0 deepspeed==0.16.9 lightning==2.4.0 transformers==4.57.6
OLDEST += datasets==4.0.0 huggingface_hub==0.36.2 tokenizers==0.22.2  # what that Transformers needs
test-oldest: $(READY)
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --no-build-isolation --target .venv/oldest $(OLDEST)
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/python -m pytest -p no:huggingface_hub --numprocesses 2 --dist loadfile tests/integration/matrix --ignore tests/integration/matrix/test_trl.py

test-oldest-trl: $(READY)
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv/oldest-trl trl==1.9.0
	PYTHONPATH=$(CURDIR)/.venv/oldest-trl $(BIN)/python -m pytest tests/integration/matrix/test_trl.py -k test_row

test-deepspeed-0.19.6: $(READY)
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv/deepspeed-0.19.6 deepspeed==0.19.6
	PYTHONPATH=$(CURDIR)/.venv/deepspeed-0.19.6 $(BIN)/python -m pytest tests/integration/test_deepspeed_engine.py

test-numpy-1.26: $(READY)
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv/numpy-1.26 "numpy==1.26.*"
	PYTHONPATH=$(CURDIR)/.venv/numpy-1.26 $(BIN)/python -m pytest tests/unit/checkpoint/migrate
