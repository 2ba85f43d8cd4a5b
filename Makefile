# Every target installs what it needs: Python packages into .venv, programs from conda-forge and npm into .tools.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(CURDIR)/.tools/bin:$(PATH)
NPM := PATH="$(CURDIR)/.tools/alchemy/bin:$$PATH" npm --ignore-scripts --no-audit --no-fund --no-update-notifier

.PHONY: demo playground test test-image chaos bench lint format crds manifests pins clean

demo: .tools/.installed
	$(BIN)/python -m testenv.demo

playground: .tools/.installed
	$(BIN)/python -m testenv.playground

test: .venv/.dev .tools/.installed .tools/alchemy/.installed
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

test-image: .venv/.dev .tools/image/.installed
	PATH="$(CURDIR)/.tools/image/bin:$$PATH" TEST_IMAGE=1 $(BIN)/pytest tests/image

chaos: FAULTS = 1000
chaos: SEED = 1
chaos: .venv/.dev .tools/.installed
	CHAOS_FAULTS=$(FAULTS) CHAOS_SEED=$(SEED) $(BIN)/pytest -s tests/chaos

bench: SUBJECTS = terraform load jobs pulumi alchemy detect replay
bench: .venv/.dev .tools/.installed
	for subject in $(SUBJECTS); do $(BIN)/python -m benchmarks.$$subject || exit; done

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

crds: .venv/.runtime
	$(BIN)/python -m stateshift.api.crds crds

manifests: NAMESPACE = stateshift
manifests: MANIFESTS = dist/install
manifests: .tools/.installed
	mkdir -p $(MANIFESTS)
	kubectl create namespace $(NAMESPACE) --dry-run=client --output yaml > $(MANIFESTS)/stateshift.yaml
	helm template stateshift charts/stateshift --namespace $(NAMESPACE) \
		$(if $(IMAGE),--set image.repository=$(IMAGE)) $(HELM_ARGS) >> $(MANIFESTS)/stateshift.yaml
	echo 'resources: [stateshift.yaml]' > $(MANIFESTS)/kustomization.yaml

pins: COMPILE = $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate
pins: .venv/.dev .tools/alchemy/.node
	$(COMPILE) pyproject.toml --group testenv --group dev -o requirements/dev.txt
	$(COMPILE) pyproject.toml --group testenv -c requirements/dev.txt -o requirements/runtime.txt
	$(NPM) install --prefix requirements/alchemy --package-lock-only --omit-lockfile-registry-resolved

clean:
	rm -rf .venv .tools

.venv/.runtime: pyproject.toml requirements/runtime.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements/runtime.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

.venv/.dev: .venv/.runtime requirements/dev.txt
	$(BIN)/pip install --quiet -r requirements/dev.txt
	touch $@

.tools/.installed: requirements/programs.txt | .venv/.runtime
	$(BIN)/python -m testenv.install $< .tools
	touch $@

.tools/image/.installed: requirements/image-programs.txt | .venv/.runtime
	$(BIN)/python -m testenv.install $< .tools/image
	touch $@

# Alchemy's engine has a Node.js of its own. The tests find both through the `alchemy-node` link.
.tools/alchemy/.node: requirements/alchemy/programs.txt | .venv/.runtime
	$(BIN)/python -m testenv.install $< .tools/alchemy
	touch $@

.tools/alchemy/.installed: requirements/alchemy/package.json requirements/alchemy/package-lock.json .tools/alchemy/.node | .tools/.installed
	cp $(filter %.json,$^) .tools/alchemy
	$(NPM) ci --prefix .tools/alchemy
	ln -sf ../alchemy/bin/node .tools/bin/alchemy-node
	touch $@
