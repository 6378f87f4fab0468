// Package overhead holds the benchmarks of what the proxy itself costs, beside
// nginx, LiteLLM and vllm-router. `make bench` runs them, and docs/figures.md has the figures.
//
// Invariants: the engine is a stub that computes nothing, so no figure here is a
// KV hit. Contenders take turns within one run, and a ratio is of one round's turns.
package overhead
