package vllm

import (
	"cmp"
	"fmt"
	"os"
	"strings"

	"go.yaml.in/yaml/v3"

	"rekindle/backend"
)

var (
	// movable flags are taken over from the command line. One in a --config file cannot be taken from the engine.
	movable = []string{"--uds", "--ssl-certfile", "--ssl-keyfile"}
	// With one of these, the engine listens in a way that rekindle cannot stand in for.
	immovable = []string{"--headless", "--grpc", "--data-parallel-supervisor-port", "--ssl-ca-certs", "--ssl-cert-reqs", "--ssl-ciphers", "--enable-ssl-refresh"}
)

// relocate reads a `vllm serve` command for `rekindle run`.
func relocate(command []string) (*backend.Relocation, error) {
	line := Launcher.Read(command, "vllm serve", "vllm.entrypoints.cli.main serve")
	if line == nil {
		return nil, nil
	}
	file, err := readConfig(line.Value("--config"))
	if err != nil {
		return nil, err
	}
	for _, flag := range immovable {
		if line.Values(flag) != nil || file[flag] != nil {
			return &backend.Relocation{Bare: true, WhyBare: "rekindle cannot listen in place of a vLLM that has " + flag + "; use `rekindle engine vllm` with `rekindle serve`"}, nil
		}
	}
	for _, flag := range movable {
		if file[flag] != nil {
			return &backend.Relocation{Bare: true, WhyBare: "vLLM's --config file has " + flag + "; move it to the command line"}, nil
		}
	}
	line.Moves = movable
	r, err := line.Relocation(cmp.Or(strings.Join(file["--host"], ""), "0.0.0.0"), cmp.Or(strings.Join(file["--port"], ""), "8000"))
	if err != nil {
		return nil, err
	}
	if socket := line.Value("--uds"); socket != "" {
		r.Listen = []backend.Listen{{Network: "unix", Address: socket}}
	}
	r.CertFile, r.KeyFile = line.Value("--ssl-certfile"), cmp.Or(line.Value("--ssl-keyfile"), line.Value("--ssl-certfile"))
	if r.Keys = line.Values("--api-key"); r.Keys == nil {
		r.Keys = file["--api-key"]
	}
	if key := line.Getenv("VLLM_API_KEY"); r.Keys == nil && key != "" {
		r.Keys = []string{key}
	}
	return r, nil
}

// readConfig returns the flags that a --config file stands for, with their values.
func readConfig(path string) (map[string][]string, error) {
	if path == "" {
		return nil, nil
	}
	var settings map[string]any
	text, err := os.ReadFile(path)
	if err == nil {
		err = yaml.Unmarshal(text, &settings)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot read vLLM's --config: %w; give a YAML file of its options", err)
	}
	flags := map[string][]string{}
	for key, value := range settings {
		values, isList := value.([]any)
		if !isList && value != nil && value != false {
			values = []any{value}
		}
		for _, value := range values {
			flag := "--" + strings.ReplaceAll(key, "_", "-")
			flags[flag] = append(flags[flag], fmt.Sprint(value))
		}
	}
	return flags, nil
}
