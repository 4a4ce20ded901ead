SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.NOTPARALLEL:
MAKEFLAGS += --no-print-directory

MACHINE ?= $(shell uname -m)
ARCH := $(subst aarch64,arm64,$(subst x86_64,amd64,$(MACHINE)))
TARGET := $(MACHINE)-unknown-linux-gnu
IMAGE := local.test/understudy:dev
# One selection of packages for every command, so that cargo builds each dependency once.
WORKSPACE := --locked --workspace
STATIC_BUILD := RUSTFLAGS='-C target-feature=+crt-static' cargo build --release --target $(TARGET) --locked \
	-p understudy-operator -p understudy-sidecar -p understudy-supervisor -p understudy-specimen
BUILDAH := buildah --root $(CURDIR)/target/buildah --runroot $(CURDIR)/target/buildah/run --storage-driver vfs

.PHONY: help
help:
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' Makefile | expand -t 12

# The outages take turns and mostly wait, so they get a cluster of their own beside the rest.
.PHONY: test
test: tools lint image harness ## Run every check and test
	@CLUSTER=$${CLUSTER:-understudy}-outages e2e/on-cluster $(MAKE) e2e-again ONLY=outage \
		>target/outages.log 2>&1 & \
	status=0; \
	$(MAKE) unit && e2e/on-cluster $(MAKE) e2e-again ONLY='--skip outage' || status=1; \
	wait $$! || status=1; cat target/outages.log; exit $$status

.PHONY: demo
demo: ## Cut the power to a primary's node on a local cluster
	@e2e/install-tools --no-tests
	@$(MAKE) image harness
	@e2e/on-cluster target/debug/demo

.PHONY: tools
tools: ## Fetch the programs that the tests need
	@e2e/install-tools

.PHONY: lint
lint: ## Check the formatting, and run the linters
	cargo fmt --check
	cargo fmt --check --manifest-path e2e/fuzz/Cargo.toml
	cargo clippy $(WORKSPACE) --all-targets -- --deny warnings
	e2e/lint

.PHONY: unit
unit: ## Run the tests that need no cluster
	cargo test $(WORKSPACE)

.PHONY: e2e
e2e: image harness ## Run the tests on a new local cluster; ONLY=name picks some
	@e2e/on-cluster $(MAKE) e2e-again

.PHONY: e2e-again
e2e-again:
	cargo test --offline $(WORKSPACE) --test cluster -- --test-threads 4 $(ONLY)

.PHONY: long
long: tools image harness ## Run the soak and the other long tests; ONLY=name picks some
	cargo install --debug --locked --git file://$(CURDIR) --root target/installed kubectl-understudy
	@e2e/on-cluster cargo test --offline $(WORKSPACE) --test cluster -- --ignored --nocapture \
		--test-threads 1 $(or $(ONLY),long_)
	cargo test $(WORKSPACE) --test conformance -- --ignored $(or $(ONLY),long_)

.PHONY: bench
bench: tools ## Measure beside the peers, and rewrite docs/performance.md; ONLY=topic picks one
	@e2e/performance $(ONLY)

.PHONY: fuzz
fuzz: ## Fuzz each parser for ten minutes; ONLY=target picks one
	e2e/fuzz/run $(ONLY)

.PHONY: generate
generate: ## Rewrite the CRD manifests and the reference page from the types
	GENERATE=1 cargo test $(WORKSPACE) --test manifests

# Static, because the supervisor runs inside other people's images.
.PHONY: programs
programs:
	$(STATIC_BUILD)
	mkdir -p target/programs/$(ARCH)
	find target/$(TARGET)/release -maxdepth 1 -type f -executable -exec cp -t target/programs/$(ARCH) {} +

.PHONY: plugin
plugin: ## Write target/kubectl-understudy
	$(STATIC_BUILD) -p kubectl-understudy --bin kubectl-understudy
	install target/$(TARGET)/release/kubectl-understudy target/
	rm target/$(TARGET)/release/kubectl-understudy

.PHONY: image
image: programs ## Write target/image.tar, which holds local.test/understudy:dev
	rm -rf target/image.tar target/buildah
	$(BUILDAH) build --quiet --isolation chroot --arch $(ARCH) --build-arg TARGETARCH=$(ARCH) --tag $(IMAGE) .
	$(BUILDAH) push --quiet $(IMAGE) docker-archive:target/image.tar:$(IMAGE)

.PHONY: harness
harness:
	cargo build $(WORKSPACE) --bins --test cluster

.PHONY: cluster
cluster: ## Start a local cluster with the chart installed; `e2e/cluster down` removes it
	e2e/cluster up
	$(MAKE) deploy

.PHONY: deploy
deploy:
	e2e/load-images target/programs/$(ARCH)
	e2e/cluster run helm upgrade --install understudy charts/understudy --wait \
		--namespace understudy-system --create-namespace \
		--set image.repository=local.test/understudy --set image.tag=dev
