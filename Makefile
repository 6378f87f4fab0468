# Engines, models and linters go under $REKINDLE_TOOLS (default ~/.cache/rekindle-tools).

# The demo's engine: llamacpp, ollama, vllm, mlx or vllm-mlx. backend/ENGINE/setup/demo.sh
# lists its settings, such as MODEL and LLAMA_SERVER.
ENGINE ?= llamacpp
# Flags of `rekindle replay`, for the demo.
REPLAY ?= --contexts 1k,2k
# The benchmarks to run, as a pattern for `go test -bench`. bench/table/README.md has the table's parts and settings.
BENCH ?= Table
# How long `make faults` runs each fuzzer.
FUZZTIME ?= 30s

# For `make gpu-check`: a Python that has PyTorch, the rekindle to use, the device, and how much KV to move.
PYTHON ?= python3
REKINDLE ?= ./rekindle
DEVICE ?= cuda
TOKENS ?= 8192

# What --version names. Outside a git checkout it is empty.
COMMIT ?= $(shell git --git-dir=.git describe --always --dirty --abbrev=12 --exclude='*' 2>/dev/null)

.PHONY: build dist demo test unit e2e test-tools lint bench bench-gpu gpu-check vllm-check faults go
.NOTPARALLEL:

build: go
	CGO_ENABLED=0 go build -ldflags '-X main.commit=$(COMMIT)' ./cmd/rekindle

dist: go
	COMMIT='$(COMMIT)' release/dist.sh

demo: build
	@test -x backend/$(ENGINE)/setup/demo.sh || { echo "ENGINE=$(ENGINE) is unknown; use llamacpp, ollama, vllm, mlx or vllm-mlx" >&2; exit 1; }
ifeq ($(ENGINE),ollama)
	backend/ollama/setup/demo.sh
else
	@mkdir -p .demo
	backend/$(ENGINE)/setup/demo.sh >.demo/$(ENGINE).toml
	./rekindle replay --config .demo/$(ENGINE).toml $(REPLAY)
endif

test: unit e2e

# The browser comes first: without root it is the one thing that cannot be installed.
test-tools:
	@for script in proxy/*/setup/test.sh backend/*/setup/test.sh cache/*/setup/test.sh; do echo $$script; $$script || exit; done

# It needs no engine and no browser.
unit: go
	backend/plugin/setup/test.sh
	cache/s3/setup/test.sh
	go test -race -timeout 30m ./...

# One package at a time: each runs real engines.
e2e: go test-tools
	go test -tags e2e -p 1 -count 1 -timeout 60m $$(grep -rl --include '*_test.go' '^//go:build.*e2e' . | xargs -n 1 dirname | sort -u)

lint: go
	.ci/lint

bench: go
	@for script in proxy/wire/setup/test.sh backend/*/setup/test.sh; do $$script || exit; done
	bench/rivals/setup/rivals.sh
	@case '$(BENCH)' in Table*) ;; *) \
		backend/llamacpp/setup/vision.sh && MODEL= KV= ENGINE_FLAGS= backend/mlx/setup/demo.sh >/dev/null && bench/overhead/setup/peers.sh ;; esac
	bench/rivals/setup/run.sh '$(BENCH)'

# The table on an NVIDIA GPU, where MLX does not run.
bench-gpu: BENCH = Table(Socket|Store|LlamaCpp|LargeKV|Writes|Hits|VLLM)
bench-gpu: go
	bench/rivals/setup/gpu.sh '$(BENCH)'

# Moves KV between a GPU and a store as vLLM's connector does. With a built rekindle it needs neither Go nor a network.
gpu-check:
	@test '$(REKINDLE)' != ./rekindle || test -x rekindle || $(MAKE) build
	PYTHONPATH=backend/plugin:backend/vllm '$(PYTHON)' backend/vllm/check/gpu_check.py --device '$(DEVICE)' --tokens '$(TOKENS)' '$(REKINDLE)'

# The connector against the newest vLLM's own code. VLLM_NEWEST names another release to try.
vllm-check: go
	backend/vllm/setup/test.sh
	go test -tags e2e -p 1 -count 1 -run NewestRelease ./backend/vllm ./e2e
	.ci/lint ./backend/vllm/...

# The full count of each fault that `make test` samples, every fuzzer, and the 30-minute soak.
faults: go test-tools
	go test -count 1 -timeout 0 ./cache -all-faults
	go test -tags e2e -count 1 -timeout 0 -run RandomDamage -v ./e2e -all-faults
	go test -tags e2e -count 1 -timeout 0 -run VLLM ./e2e -all-families
	go test -tags e2e -count 1 -timeout 0 -run RandomTraffic -v ./e2e -traffic-seeds 10
	@grep -rE --include '*_test.go' '^func Fuzz' . | sed -E 's|/[^/]*:func ([[:alnum:]]+).*| \1|' | while read -r package name; do \
		echo $$package $$name; go test -run '^$$' -fuzz "^$$name$$" -fuzztime $(FUZZTIME) -fuzzminimizetime 1x $$package || exit; done
	go test -tags e2e -race -count 1 -timeout 0 -run Soak -v ./cmd/rekindle -all-faults

go:
	@command -v go >/dev/null || { echo "Go is missing; get it from https://go.dev/dl" >&2; exit 1; }
