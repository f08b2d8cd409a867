# make demo           ZooKeeper and three brokers on this machine; ARGS go to `zurau demo`
# make test           unit and integration tests; ARGS go to pytest
# make dist           the release archive, in target/dist
# make test-install   the archive, the packaged crates and a git URL, each installed and tried
# make test-compose   the Compose cluster, built and tried for real
# make test-foreign   sarama, kafka-go and an old kafka-python
# make test-disks     every order of stopping and starting three brokers, with disks emptied
# make test-lessons   each lesson 20 times in each language, and once slowly; see LESSON_ROUNDS
# make lesson-screenshots   a picture of every step, in target/screenshots; ARGS name lessons
# make test-alerts    eight real troubles, until each has fired its alert in a real Prometheus
# make chaos          faults on real processes; see CHAOS_SECONDS, CHAOS_SEED and CHAOS_BROKERS
# make simulate       100,000 runs of the simulator; SEEDS=n for another number, SEED=n to see one
# make fuzz           libFuzzer on every parser, for FUZZ_SECONDS each; ARGS name its targets
# make interop        beside and against Apache Kafka 2.4.1 or 3.9, which KAFKA_HOME names
# make bench          the benchmark; ARGS name its subjects
# make lint           formatters, linters and type checks

VENV := target/venv
# Tests spend much of their time waiting for sessions and timeouts, so this suits two cores.
WORKERS ?= 3
# The formatter and linter of the console's page.
BIOME := $(or $(shell command -v biome),target/biome/bin/biome)

# BINARY names a zurau to pack, instead of building one.
DIST := target/dist
VERSION = $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
RELEASE = zurau-$(VERSION)-$(shell rustc --print host-tuple)
FOLDER = $(DIST)/$(RELEASE)
SCRIPTS := zookeeper-server-start zookeeper-server-stop zookeeper-shell $(addprefix kafka-, \
    acls broker-api-versions cluster configs console-consumer console-producer consumer-groups \
    consumer-perf-test delete-records dump-log features get-offsets leader-election log-dirs \
    preferred-replica-election producer-perf-test reassign-partitions run-class server-start \
    server-stop topics transactions)

.PHONY: demo dist dist-folder test test-install test-compose test-foreign chaos simulate interop
.PHONY: test-alerts prometheus
.PHONY: test-lessons lesson-screenshots test-class test-disks fuzz bench lint

demo:
	@$(call need,$(TO_RUN))
	cargo build --release --locked
	@exec target/release/zurau demo $(ARGS)

dist: dist-folder
	tar --create --gzip --owner 0 --group 0 --numeric-owner --file $(FOLDER).tar.gz \
	    --directory $(DIST) $(RELEASE)

dist-folder:
ifndef BINARY
	@$(call need,$(TO_BUILD))
	cargo build --profile lto --locked
endif
	rm -rf $(FOLDER)
	install -D $(or $(BINARY),target/lto/zurau) $(FOLDER)/bin/zurau
	cp -R config docs README.md LICENSE $(FOLDER)
	for script in $(SCRIPTS); do ln -s zurau $(FOLDER)/bin/$$script.sh || exit; done
	mkdir $(FOLDER)/completions
	$(FOLDER)/bin/zurau completions bash > $(FOLDER)/completions/zurau.bash
	$(FOLDER)/bin/zurau completions fish > $(FOLDER)/completions/zurau.fish
	$(FOLDER)/bin/zurau completions zsh > $(FOLDER)/completions/_zurau

test: $(VENV)/requirements.txt prometheus
	@$(call need,$(TO_RUN) kcat chromium openssl fontconfig fonts-dejavu-core fonts-noto-cjk)
	cargo build --workspace --locked --bins --tests --example pipeline
	cargo test --workspace --locked --lib $(if $(ZURAU_KAFKA_FIXTURES),-- --include-ignored)
	$(VENV)/bin/pytest integration -m 'not apart' -n $(WORKERS) --dist loadfile $(ARGS)

test-install: dist $(VENV)/requirements.txt
	@$(call need,$(TO_RUN) git)
	ZURAU_ARCHIVE=$(FOLDER).tar.gz $(VENV)/bin/pytest integration/packaging/test_install.py $(ARGS)

test-compose: $(VENV)/requirements.txt
	cargo build --locked
	$(VENV)/bin/pytest integration/packaging/test_compose.py integration/limits/test_limits.py -m apart $(ARGS)

test-foreign: $(VENV)/requirements.txt
	@$(call need,$(TO_RUN) golang-go golang-github-shopify-sarama-dev python3-kafka)
	@$(call need,golang-github-segmentio-kafka-go-dev)
	cargo build --locked
	$(VENV)/bin/pytest integration/foreign $(ARGS)

test-class: $(VENV)/requirements.txt
	@$(call need,$(TO_RUN) iproute2)
	cargo build --locked
	$(VENV)/bin/pytest integration/classroom/test_class.py -m apart $(ARGS)

test-disks: $(VENV)/requirements.txt
	@$(call need,$(TO_RUN))
	cargo build --locked
	$(VENV)/bin/pytest integration/replication/test_lost_records.py -m apart $(ARGS)

test-lessons: $(VENV)/requirements.txt
	@$(call need,$(TO_RUN))
	cargo build --locked
	$(VENV)/bin/pytest integration/classroom/test_lessons_soak.py -m apart -s $(ARGS)

lesson-screenshots: $(VENV)/requirements.txt
	@$(call need,$(TO_RUN) chromium)
	cargo build --locked
	$(VENV)/bin/python integration/screenshot_lessons.py $(ARGS)

test-alerts: $(VENV)/requirements.txt prometheus
	@$(call need,$(TO_RUN) openssl)
	cargo build --locked
	$(VENV)/bin/pytest integration/monitoring/test_troubles.py $(ARGS)

chaos: $(VENV)/requirements.txt
	@$(call need,$(TO_RUN))
	cargo build --locked
	CHAOS_SECONDS=$(or $(CHAOS_SECONDS),300) $(VENV)/bin/pytest integration/chaos/test_chaos.py -s

simulate:
	@$(call need,$(TO_BUILD))
	ZURAU_SEEDS=$(or $(SEEDS),100000) ZURAU_SEED=$(SEED) ZURAU_LEVEL=$(LEVEL) cargo test --locked \
	    --package zurau-simulation --profile simulation -- --nocapture every_seed

fuzz:
	@$(call need,$(TO_BUILD))
	integration/fuzz/run $(ARGS)

interop: $(VENV)/requirements.txt
	@test -n "$(KAFKA_HOME)" || { echo "Set KAFKA_HOME to an unpacked Kafka 2.4.1 or 3.9." >&2; exit 1; }
	@$(call need,$(TO_RUN))
	cargo build --locked
	$(VENV)/bin/pytest integration/interop $(ARGS)

bench: $(VENV)/requirements.txt
	@$(call need,$(TO_RUN) kcat chromium openssl)
	cargo build --release --locked --bins --example bench
	target/release/examples/bench $(ARGS)

lint: $(VENV)/requirements.txt $(BIOME)
	@$(call need,$(TO_BUILD) shellcheck)
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	$(VENV)/bin/ruff format --check integration
	$(VENV)/bin/ruff check integration
	cd integration && ../$(VENV)/bin/mypy --cache-dir ../target/mypy
	shellcheck .ci/run integration/fuzz/run integration/fuzz/instrument
	$(BIOME) ci --error-on-warnings

target/biome/bin/biome:
	@command -v micromamba >/dev/null || \
	    { echo "Install Biome 2.4, or micromamba to fetch it from conda-forge." >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/target/biome -c conda-forge biome=2.4.10

prometheus: $(if $(shell command -v prometheus >/dev/null && command -v promtool),,target/prometheus/usr)

# Installing Debian's package would start a server, so it is only unpacked. Newer releases have
# promtool in a package of its own. conda-forge's build has none.
target/prometheus/usr:
	@command -v apt-get >/dev/null || { echo "Install Prometheus, with promtool." >&2; exit 1; }
	mkdir -p target/prometheus
	cd target/prometheus && { apt-get -qq download prometheus || { \
	    $$([ "$$(id -u)" = 0 ] || echo sudo) apt-get -qq update && \
	    apt-get -qq download prometheus; }; }
	cd target/prometheus && { apt-get -qq download promtool 2>/dev/null || :; }
	cd target/prometheus && for deb in *.deb; do dpkg-deb -x $$deb . && rm $$deb || exit; done

$(VENV)/requirements.txt: integration/requirements.txt
	@$(call need,python3-venv)
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --requirement $<
	cp $< $@

# System packages, by their names in Debian and Ubuntu, and how to tell that one is there.

TO_BUILD := build-essential pkg-config libssl-dev
TO_RUN := $(TO_BUILD) default-jre-headless zookeeper

has-build-essential = command -v cc
has-pkg-config = command -v pkg-config
has-libssl-dev = pkg-config --atleast-version 3 openssl
has-default-jre-headless = command -v java
has-zookeeper = test -n "$(ZOOKEEPER_HOME)" || test -e /usr/share/java/zookeeper.jar
has-golang-go = command -v go
has-golang-github-shopify-sarama-dev = test -d /usr/share/gocode/src/github.com/Shopify/sarama
has-golang-github-segmentio-kafka-go-dev = test -d /usr/share/gocode/src/github.com/segmentio/kafka-go
has-python3-kafka = /usr/bin/python3 -c 'import kafka'
has-kcat = command -v kcat
has-openssl = command -v openssl
has-git = command -v git
has-iproute2 = command -v ip
has-chromium = command -v chromium
has-fontconfig = command -v fc-list
has-fonts-dejavu-core = fc-list "DejaVu Sans" | grep -q .
has-fonts-noto-cjk = fc-list :lang=zh | grep -q .
has-python3-venv = python3 -c 'import ensurepip'
has-shellcheck = command -v shellcheck

define need
missing=; \
$(foreach package,$1,($(has-$(package))) >/dev/null 2>&1 || missing="$$missing $(package)";) \
if ! command -v cargo >/dev/null; then \
    echo "Rust is missing: install it from https://rustup.rs and try again." >&2; exit 1; \
elif [ -n "$$missing" ] && command -v apt-get >/dev/null; then \
    echo "Missing:$$missing. Installing with apt-get."; \
    apt="$$([ "$$(id -u)" = 0 ] || echo sudo) env DEBIAN_FRONTEND=noninteractive apt-get -qq"; \
    $$apt update; \
    $$apt install --yes --no-install-recommends $$missing; \
elif [ -n "$$missing" ]; then \
    echo "Missing, by Debian's names:$$missing. Install your system's equivalents." >&2; \
    echo "For ZooKeeper, ZOOKEEPER_HOME may name an unpacked release, 3.5 or newer." >&2; exit 1; \
fi
endef
