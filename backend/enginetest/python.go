package enginetest

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"rekindle/backend"
	"rekindle/backend/process"
)

// VLLMEnv is the environment of the CPU build of vLLM, on one thread.
var VLLMEnv = []string{
	"VLLM_CPU_KVCACHE_SPACE=1", "VLLM_CPU_OMP_THREADS_BIND=nobind", "OMP_NUM_THREADS=1",
	"VLLM_HOST_IP=127.0.0.1", "VLLM_NO_USAGE_STATS=1", "HF_HUB_OFFLINE=1",
}

// VLLMFlags suit that build.
var VLLMFlags = []string{"--host", "127.0.0.1", "--enforce-eager", "--dtype", "float32", "--block-size", "32", "--max-model-len", "4608"}

// VLLM configures `rekindle engine vllm` for a model folder. Flags come last, so they win.
func VLLM(t testing.TB, rekindle, model string, flags ...string) backend.Config {
	t.Helper()
	launcher := []string{rekindle, "engine", "vllm", "--python", Tool(t, "vllm/bin/python"), "--", model}
	return onFreePort(t, slices.Concat([]string{"env"}, VLLMEnv, launcher, VLLMFlags, flags))
}

// MLX configures `rekindle engine mlx` for a model folder, on one thread.
func MLX(t testing.TB, rekindle, model string, flags ...string) backend.Config {
	t.Helper()
	return onMLX(t, rekindle, "mlx", append([]string{"--model", model}, flags...))
}

// VLLMMLX configures `rekindle engine vllm-mlx` for a model folder, on one thread.
func VLLMMLX(t testing.TB, rekindle, model string, flags ...string) backend.Config {
	t.Helper()
	return onMLX(t, rekindle, "vllm-mlx", append([]string{model, "--host", "127.0.0.1"}, flags...))
}

func onMLX(t testing.TB, rekindle, engine string, args []string) backend.Config {
	t.Helper()
	return onFreePort(t, append([]string{
		// The Linux wheel's own BLAS is 12 times slower.
		"env", "LD_PRELOAD=" + Tools(t) + "/" + engine + "/lib/libopenblas.so.0", "OPENBLAS_NUM_THREADS=1", "OMP_NUM_THREADS=1", "HF_HUB_OFFLINE=1",
		rekindle, "engine", engine, "--python", Tool(t, engine+"/bin/python"), "--",
	}, args...))
}

func onFreePort(t testing.TB, command []string) backend.Config {
	t.Helper()
	free, err := process.FreePort()
	if err != nil {
		t.Fatal(err)
	}
	port := strconv.Itoa(free)
	return backend.Config{URL: "http://127.0.0.1:" + port, Kind: "auto", Command: append(command, "--port", port)}
}

// VLLMTests runs test modules of backend/vllm/tests with the CPU build's interpreter. Packages in the folders of
// path come before its own. No module starts an engine that computes.
func VLLMTests(t testing.TB, path []string, modules ...string) {
	t.Helper()
	root, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}").Output()
	if err != nil {
		t.Fatal(err)
	}
	cmd := exec.Command(Tool(t, "vllm/bin/python"), slices.Concat([]string{"-m", "unittest"}, modules)...)
	cmd.Dir = filepath.Join(strings.TrimSpace(string(root)), "backend", "vllm")
	path = slices.Concat([]string{".", "../plugin", "tests", "check"}, path)
	cmd.Env = slices.Concat(os.Environ(), VLLMEnv, []string{
		"PYTHONPATH=" + strings.Join(path, ":"), "MODELS=" + Tool(t, "models"),
		"VLLM_TARGET_DEVICE=cpu", "VLLM_ENABLE_V1_MULTIPROCESSING=0", "VLLM_LOGGING_LEVEL=ERROR",
	})
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}

// PluginTests runs a Python test file with an engine's interpreter, from that engine's folder under backend.
func PluginTests(t testing.TB, python, file string) {
	t.Helper()
	cmd := exec.Command(Tool(t, python), file)
	cmd.Env = append(os.Environ(), "PYTHONPATH=.:../plugin:../mlx", "OMP_NUM_THREADS=1")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}
