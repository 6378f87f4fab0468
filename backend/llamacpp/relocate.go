package llamacpp

import (
	"cmp"
	"context"
	"encoding/csv"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"rekindle/backend"
	"rekindle/backend/llamacpp/internal/settings"
	"rekindle/backend/process"
)

var (
	// With one of these, llama-server prints something and exits.
	printOnly = []string{"-h", "--help", "--usage", "--version", "--license", "-cl", "--cache-list", "--completion-bash", "--list-devices"}
	// With one of these, it keeps no conversation.
	noConversations = []string{"--embedding", "--embeddings", "--rerank", "--reranking"}
	addressFlags    = []string{"--host", "--port", "--ssl-key-file", "--ssl-cert-file"}
	portInHelp      = regexp.MustCompile(`(?m)^\s*--port .*\(default: (\d+)\)`)
	// The engine takes its prefix to the letter, so it has to be one that no URL cleans or escapes.
	plainPrefix = regexp.MustCompile(`^(/[\w~@+-][\w~@+.-]*)*$`)
)

// relocate reads a llama-server command for `rekindle run`.
func relocate(command []string) (*backend.Relocation, error) {
	server := serverAt(command)
	if server < 0 {
		return nil, nil
	}
	has := func(flags []string) bool {
		return slices.ContainsFunc(command[server:], func(arg string) bool { return slices.Contains(flags, arg) })
	}
	if has(printOnly) {
		return &backend.Relocation{Bare: true}, nil
	}
	own, r := settingsOf(command, server), &backend.Relocation{}
	r.CertFile, _ = own.Option("LLAMA_ARG_SSL_CERT_FILE", "--ssl-cert-file")
	r.KeyFile, _ = own.Option("LLAMA_ARG_SSL_KEY_FILE", "--ssl-key-file")
	r.Prefix, _ = own.Option("LLAMA_ARG_API_PREFIX", "--api-prefix")
	if !plainPrefix.MatchString(r.Prefix) {
		why := fmt.Sprintf("the prefix is %q; give --api-prefix a plain path such as /api, with no slash at its end", r.Prefix)
		return &backend.Relocation{Bare: true, WhyBare: why}, nil
	}
	// Without pooling, such an engine may crash on any completion, and so on the probe's.
	pooling, _ := own.Option("LLAMA_ARG_POOLING", "--pooling")
	if own.Enabled("LLAMA_ARG_EMBEDDINGS", "--embedding", "--embeddings") && (pooling == "" || pooling == "none") {
		return &backend.Relocation{Bare: true, WhyBare: "the engine serves embeddings; if it is to chat too, give it --pooling mean or last"}, nil
	}
	var err error
	if r.Listen, err = addresses(own, command[:server+1]); err != nil {
		return nil, err
	}
	if r.Keys, err = apiKeys(own); err != nil {
		return nil, err
	}
	if own.SlotDir == "" {
		r.Closed = refuseSlotActions
	}
	rest := process.WithoutOptions(command[server:], func(flag string) bool { return slices.Contains(addressFlags, strings.ReplaceAll(flag, "_", "-")) })
	r.Command = func(at backend.Private, keep bool) backend.Moved {
		c := at.Config
		c.Command = slices.Concat(command[:server], rest, []string{"--host", "127.0.0.1", "--port", strconv.Itoa(at.Port)})
		if r.CertFile != "" { // a variable or a config.ini may have named them
			c.Command = append(c.Command, "--ssl-cert-file", "", "--ssl-key-file", "")
		}
		moved := backend.Moved{Command: launch(c, at.CacheDir, keep && !has(noConversations))}
		moved.NeedsSaving = slices.Contains(moved.Env, MemoryTierVariable+"=1")
		if own.SlotDir == "" {
			moved.SlotDir = DefaultSlotDir(c, at.CacheDir)
		}
		return moved
	}
	return r, nil
}

func addresses(own settings.Settings, program []string) (all []backend.Listen, err error) {
	hosts, _ := own.Option("LLAMA_ARG_HOST", "--host")
	port, _ := own.Option("LLAMA_ARG_PORT", "--port")
	for host := range strings.SplitSeq(cmp.Or(hosts, "127.0.0.1"), ",") {
		address := backend.Listen{Network: "unix", Address: strings.TrimSpace(host)}
		if !strings.HasSuffix(address.Address, ".sock") {
			if port == "" {
				port = defaultPort(program)
			}
			if address, err = backend.ListenTCP(address.Address, port); err != nil {
				return nil, err
			}
			if address.Network == "tcp" && strings.Contains(host, ":") && strings.Contains(hosts, ",") {
				address.Network = "tcp6" // beside other addresses, :: leaves IPv4 to them
			}
		}
		all = append(all, address)
	}
	return all, nil
}

// defaultPort asks the program, because builds differ.
func defaultPort(program []string) string {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	help, _ := exec.CommandContext(ctx, program[0], slices.Concat(program[1:], []string{"--help"})...).Output() // its start will fail too, and say why
	if found := portInHelp.FindSubmatch(help); found != nil {
		return string(found[1])
	}
	return "8080"
}

// apiKeys adds up every source, as the engine does. The first key is the one that rekindle sends.
func apiKeys(own settings.Settings) (keys []string, err error) {
	for _, list := range own.Options("LLAMA_API_KEY", "--api-key") {
		fields := csv.NewReader(strings.NewReader(list))
		fields.LazyQuotes = true
		row, _ := fields.Read() // with lazy quotes, only an empty list fails
		keys = append(keys, row...)
	}
	var beforeCR []string
	for _, path := range own.Options("LLAMA_ARG_API_KEY_FILE", "--api-key-file") {
		text, err := os.ReadFile(path)
		if err != nil {
			return nil, fmt.Errorf("%w; give --api-key-file a file with one key on each line", err)
		}
		for line := range strings.Lines(string(text)) {
			switch key := strings.TrimRight(line, "\r\n"); {
			case strings.HasPrefix(line, "#"):
			case strings.Contains(line, "\r"): // outside Windows the engine takes that for part of the key, and no request can match
				beforeCR = append(beforeCR, key)
			default:
				keys = append(keys, key)
			}
		}
	}
	return slices.DeleteFunc(append(keys, beforeCR...), func(key string) bool { return key == "" }), nil
}

// refuseSlotActions answers as an engine without a slot folder does.
func refuseSlotActions(method, path string) *backend.Refusal {
	if method != http.MethodPost || !strings.HasPrefix(path, "/slots/") {
		return nil
	}
	return &backend.Refusal{Status: http.StatusNotImplemented, Message: "To save, restore or erase slots, start the server with --slot-save-path."}
}
