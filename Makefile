# make run        set this machine up, start the server and try one sandbox
# make build      write bin/
# make dist       write the release archives to dist/
# make test       lint, then test every feature once
# make test-full  the same, with the slow cases
# make soak       thousands of random operations, with crashes, against a model
# make race       the unit and end-to-end tests, and their servers, under the race detector
# make lab        only the tests that need KVM and ublk
#
# ARGS are the server's settings: make run ARGS='--listen 0.0.0.0:8000'

SHELL := /bin/bash
CACHE := $(CURDIR)/.cache
export PATH := $(CACHE)/bin:$(PATH)
export CGO_ENABLED := 0
# The same flags everywhere, so that builds, linters and tests compile each package once.
export GOFLAGS += -trimpath
# With those flags two checkouts would share findings, and the linter would look for their nolint comments in the wrong one.
export GOLANGCI_LINT_CACHE := $(CACHE)/lint

SUDO := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env env "PATH=$(PATH)")
SHORT := -short
# Minutes after which a package is taken to hang, and prints its stacks. The lab waits longer, so that they are seen.
LIMIT = $(if $(SHORT),25,150)
TEST = AENV_GUEST_DIR=$(CACHE)/guest gotestsum --format $(FORMAT) -- -count=1 -timeout $(LIMIT)m $(SHORT)
FORMAT := pkgname
GUEST_TESTS := ./vmm ./test/e2e
LAB_TESTS := ./ublk/... ./ebpf ./ebpf/steer ./internal/cgroup $(GUEST_TESTS)

.PHONY: build dist run test test-full lab soak race lint unit e2e test-setup
.NOTPARALLEL:

build:
	@scripts/tools.sh go
	go build -ldflags='-s -w' -o bin/ ./cmd/...

dist:
	@scripts/tools.sh go
	scripts/dist.sh dist

run: build
	$(SUDO) bin/aenv setup $(ARGS)
	exec $(SUDO) bin/aenv serve --prove $(ARGS)

# With Firecracker the lab takes as long as all the rest, so each gets a core.
ifeq ($(shell command -v firecracker),)
test: lint unit e2e lab
else
test: test-setup
	$(MAKE) --no-print-directory -o test-setup lab & \
	$(MAKE) --no-print-directory -o test-setup lint unit e2e HALVES=; \
	status=$$?; wait $$! && exit $$status
endif

test-full:
	$(MAKE) --no-print-directory test SHORT=

# Asking for QEMU keeps setup from downloading Firecracker.
test-setup:
	@scripts/tools.sh go
	@scripts/tools.sh test & $(MAKE) --no-print-directory build; status=$$?; wait $$! && exit $$status
	@$(if $(SHORT),,scripts/tools.sh slow)
	$(SUDO) bin/aenv setup --vmm qemu --home $(CACHE) $(if $(SHORT),,--code-interpreter)
	$(if $(SHORT),,$(SUDO) scripts/docker-root.sh $(CACHE)/docker-root.tar)
	$(if $(SHORT),,$(SUDO) scripts/deploy-roots.sh $(CACHE)/deploy)
	@scripts/tools.sh lab
	go build -o bin/ ./test/lab
	cd examples && node-newest node_modules/.bin/tsc --outDir ../test/sdk/node20/build

lint: test-setup
	go vet ./...
	golangci-lint run
	shellcheck .ci/run scripts/*.sh deploy/*.sh deploy/docker/*.sh test/harbor/task/*/*.sh envd/standin/ready/*.sh cli/client/*.sh
	shellcheck --shell sh host/guest/*.sh
	$(CACHE)/venv/bin/ruff check examples test host/guest
	$(CACHE)/venv/bin/mypy --strict --cache-dir $(CACHE)/mypy examples/*.py
	$(CACHE)/venv/bin/mypy --strict --allow-untyped-calls --cache-dir $(CACHE)/mypy host/guest/aenv_interpreter

unit: test-setup
	$(TEST) -exec '$(SUDO) env' $(filter-out $(GUEST_TESTS:./%=agentenv/%),$(shell PATH="$(PATH)" go list ./...))

# An emulated guest keeps one core busy, so these tests run as two halves at once.
HALF := '^Test[A-E]'
HALVES := yes
e2e lab: FORMAT := testname
e2e: test-setup
ifdef HALVES
	$(TEST) -p 1 -exec '$(SUDO) env' -run $(HALF) $(GUEST_TESTS) & \
	$(TEST) -p 1 -exec '$(SUDO) env' -skip $(HALF) $(GUEST_TESTS); \
	status=$$?; wait $$! && exit $$status
else
	$(TEST) -p 1 -exec '$(SUDO) env' $(GUEST_TESTS)
endif

lab: test-setup
	$(TEST) -p 1 -exec '$(SUDO) $(CURDIR)/bin/lab -again -timeout $(LIMIT)m30s' $(LAB_TESTS)

# The guest's program stays static. Servers write their reports to files, since tests kill them.
RACES := $(CACHE)/races
race: test-setup
	$(SUDO) rm -rf $(RACES) && mkdir $(RACES)
	CGO_ENABLED=1 go build -race -o bin/ ./cmd/aenv
	GORACE=log_path=$(RACES)/report $(MAKE) --no-print-directory -k -o test-setup unit e2e TEST='CGO_ENABLED=1 $(TEST) -race'; \
	status=$$?; $(MAKE) --no-print-directory build; ! $(SUDO) grep -r '' $(RACES) && exit $$status

SEED := 1
SOAK = AENV_GUEST_DIR=$(CACHE)/guest go test -count=1 -timeout 6h -v -run '^TestModel$$' ./test/e2e
soak: test-setup
	$(SOAK) -exec '$(SUDO) env' -soak.seed $(SEED) -soak.ops 5000 -soak.kills 100
	$(SOAK) -exec '$(SUDO) $(CURDIR)/bin/lab -timeout 6h' -soak.seed $(SEED) -soak.ops 200 -soak.kills 10
