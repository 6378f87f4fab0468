package main

import (
	"rekindle/backend"
	"rekindle/backend/llamacpp"
	"rekindle/backend/mlx"
	"rekindle/backend/openai"
	"rekindle/backend/plugin"
	"rekindle/backend/vllm"
)

// engines lists the kinds of backend, in the order in which "auto" tries them.
func engines(c config) []backend.Engine {
	hub := plugin.NewHub(c.Plugins)
	return []backend.Engine{
		llamacpp.Engine,
		vllm.Engine(hub),
		mlx.Engine(hub),
		openai.Engine,
	}
}
