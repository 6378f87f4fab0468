package ollama

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"rekindle/backend/process"
	"rekindle/internal/running"
)

// ordersVariable passes through Ollama to the stand-in.
const ordersVariable = "REKINDLE_OLLAMA"

// orders tell the stand-in what it stands in for.
type orders struct {
	Server   string   // Ollama's own llama-server
	CacheDir string   // of the run that started Ollama
	Run      []string // rekindle's arguments for another run on that store
}

func (o orders) variable() string {
	encoded, _ := json.Marshal(o) // plain data
	return ordersVariable + "=" + string(encoded)
}

// StandIn returns at once unless Ollama has started this process as its llama-server. Then it never returns:
// it calls rekindle with the arguments of a run, or becomes the real llama-server. rekindle returns only if it fails.
func StandIn(rekindle func(args []string) error) {
	var o orders
	if filepath.Base(os.Args[0]) != serverName || json.Unmarshal([]byte(os.Getenv(ordersVariable)), &o) != nil {
		return
	}
	command := append([]string{o.Server}, os.Args[1:]...)
	if file, worthIt := conversingModel(command); worthIt && storeIsOpen(o.CacheDir) {
		name := cmp.Or(modelName(file), filepath.Base(file))
		lasting, err := withLastingShards(command, o.CacheDir)
		if err == nil {
			err = rekindle(slices.Concat(o.Run, []string{"--name", name + " in Ollama", "--runner-of", name, "--"}, lasting, []string{"--alias", name}))
		}
		fmt.Fprintf(os.Stderr, "rekindle: the KV of %s is not being kept: %v\n", name, err)
	}
	fmt.Fprintln(os.Stderr, "error:", process.Become(command)) // Ollama passes a line that starts so on to its client
	os.Exit(1)
}

// conversingModel returns the model of a command, unless it has none, as when Ollama looks for GPUs, or has no
// conversations. Ollama itself turns the RAM cache off for a model whose prompts do not repeat.
func conversingModel(command []string) (file string, ok bool) {
	file, ok = process.Info{Args: command}.Option("", "--model")
	return file, ok && !slices.Contains(command, "--embedding") && !slices.Contains(command, "--cache-ram")
}

// storeIsOpen reports whether there is a host. Without one, each load would wait for it.
func storeIsOpen(cacheDir string) bool {
	proxies, _ := running.List(cacheDir) // no list, no host
	return slices.ContainsFunc(proxies, func(p running.Proxy) bool { return p.HasStore })
}
