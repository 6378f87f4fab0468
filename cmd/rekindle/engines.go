package main

import (
	"rekindle/backend"
	"rekindle/backend/llamacpp"
	"rekindle/backend/openai"
)

// engines lists the kinds of backend, in the order in which "auto" tries them.
func engines(_ config) []backend.Engine {
	return []backend.Engine{
		llamacpp.Engine,
		openai.Engine,
	}
}
