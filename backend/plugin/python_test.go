package plugin

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"rekindle/backend/enginetest"
	"rekindle/backend/process"
	"rekindle/bench/table"
	"rekindle/cache"
)

// python runs the embedded client, as a launcher unpacks it, with one open ticket.
func (b *bed) python(env []string, args ...string) string {
	b.tb.Helper()
	python := enginetest.Python(b.tb)
	b.tb.Setenv("XDG_CACHE_HOME", b.tb.TempDir())
	unpacked, err := unpack(client)
	if err != nil {
		b.tb.Fatal(err)
	}
	active := b.adapter.newRequest(cache.Namespace{})
	cmd := exec.Command(python, args...)
	cmd.Env = append(os.Environ(), append(env, "PYTHONPATH="+unpacked, "TICKET="+b.adapter.open(active).ID)...)
	out, err := cmd.CombinedOutput()
	if err != nil {
		b.tb.Fatalf("%v\n%s", err, out)
	}
	return string(out)
}

func TestThePythonClientReachesADirectoryTooLongForASocket(t *testing.T) {
	dir := filepath.Join(t.TempDir(), strings.Repeat("long é ", 20))
	b := newBed(t, bedOptions{dir: dir})
	b.python([]string{"REKINDLE_STORE=" + dir}, "tests/test_client.py", "RealStore")
}

func TestThePythonClientSpeaksTCPWithAToken(t *testing.T) {
	port, err := process.FreePort()
	if err != nil {
		t.Fatal(err)
	}
	config := Config{Listen: fmt.Sprint("127.0.0.1:", port), Token: "0123456789abcdef"}
	b := newBed(t, bedOptions{config: config})
	b.python([]string{"REKINDLE_STORE=tcp://" + config.Listen, "REKINDLE_TOKEN=" + config.Token}, "tests/test_client.py", "RealStore")
}

func TestThePythonClientTakesFaultsAsMisses(t *testing.T) {
	newBed(t, bedOptions{}).python(nil, "tests/test_client.py", "BadStores", "Fingerprints", "Lifecycles", "Versions")
}

// BenchmarkTableSocket saves and loads 256 MiB through the Python client, beside a plain file.
func BenchmarkTableSocket(b *testing.B) {
	bed := newBed(b, bedOptions{maxSize: 20 << 30})
	out := bed.python([]string{"REKINDLE_STORE=" + bed.store.Dir()}, "tests/throughput.py", strconv.Itoa(table.Rounds(b, 5)))
	var rates struct{ Save, Load, Write, Read []float64 }
	if err := json.Unmarshal([]byte(out), &rates); err != nil {
		b.Fatalf("%v\n%s", err, out)
	}
	const save, load = "Save through the plugin socket, 256 MiB", "Load through the plugin socket, 256 MiB"
	table.Add(b, table.Row{What: save, Beside: "a plain file, synced", Unit: "GB/s", Ours: rates.Save, Theirs: rates.Write})
	table.Add(b, table.Row{What: save, Beside: "a load through it", Unit: "GB/s", Ours: rates.Save, Theirs: rates.Load})
	table.Add(b, table.Row{What: load, Beside: "a plain file, warm page cache", Unit: "GB/s", Ours: rates.Load, Theirs: rates.Read})
}
