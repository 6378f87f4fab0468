//go:build e2e

package overhead

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	ps "github.com/shirou/gopsutil/v4/process"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/backend/process"
	"rekindle/bench/rig"
)

// contender is a proxy in front of the stub, or the stub itself.
type contender struct {
	name, address string
	processes     []*ps.Process
}

// newContender lists the processes once: a search for them would disturb a measurement.
func newContender(name, address string, pid int) contender {
	leader := &ps.Process{Pid: int32(pid)}
	workers, _ := leader.Children() // most have none
	return contender{name, address, append(workers, leader)}
}

func freeAddress(tb testing.TB) (address, port string) {
	free, err := process.FreePort()
	must(tb, err)
	return fmt.Sprint("127.0.0.1:", free), fmt.Sprint(free)
}

// launch runs a command until the benchmark ends, and waits until it relays a stream.
func launch(tb testing.TB, name, address string, env []string, command ...string) contender {
	p, err := process.Start(process.Spec{Command: command, Env: env, LogPath: filepath.Join(tb.TempDir(), "log")})
	must(tb, err)
	launched.Store(p, nil)
	tb.Cleanup(func() {
		launched.Delete(p)
		p.Kill()
	})
	for deadline := time.Now().Add(3 * time.Minute); ; time.Sleep(50 * time.Millisecond) {
		c, err := dial(address)
		if err == nil {
			_, err = c.stream(newRequest("", "stub", prompt(100)), ignoreToken)
			c.Close()
		}
		if err == nil {
			return newContender(name, address, p.PID())
		}
		if p.Err() != nil || time.Now().After(deadline) {
			tb.Fatalf("%s does not serve: %v", name, cmp.Or(p.Err(), err))
		}
	}
}

func self(tb testing.TB) string {
	path, err := os.Executable()
	must(tb, err)
	return path
}

func startStub(tb testing.TB) contender {
	address, _ := freeAddress(tb)
	return launch(tb, "no proxy", address, []string{stubVariable + "=" + address}, self(tb))
}

func peer(tb testing.TB, name string) string {
	path := filepath.Join(enginetest.Tools(tb), "peers", name)
	if _, err := os.Stat(path); err != nil {
		tb.Fatalf("%v; run bench/overhead/setup/peers.sh", err)
	}
	return path
}

// Bodies stay in memory and connections stay open, which is nginx at its fastest.
const nginxConfig = `
daemon off;
worker_processes auto;
worker_rlimit_nofile 8192;
pid nginx.pid;
events { worker_connections 4096; }
http {
	access_log off;
	client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
	client_body_buffer_size 128k;
	keepalive_requests 100000000;
	upstream stub { server %s; keepalive 256; keepalive_requests 100000000; }
	server {
		listen %s backlog=4096;
		location / {
			proxy_pass http://stub;
			proxy_http_version 1.1;
			proxy_set_header Connection "";
			proxy_buffering off;
			proxy_request_buffering off;
		}
	}
}`

func writeTemp(tb testing.TB, name, text string) string {
	path := filepath.Join(tb.TempDir(), name)
	must(tb, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func startNginx(tb testing.TB, stub contender) contender {
	address, _ := freeAddress(tb)
	config := writeTemp(tb, "nginx.conf", fmt.Sprintf(nginxConfig, stub.address, address))
	return launch(tb, "nginx", address, nil, peer(tb, "nginx"), "-p", filepath.Dir(config), "-e", "stderr", "-c", config)
}

const liteLLMConfig = `
model_list:
  - model_name: stub
    litellm_params: {model: openai/stub, api_base: "http://%s/v1", api_key: none}
litellm_settings: {telemetry: false}
general_settings: {master_key: %s}
`

func startLiteLLM(tb testing.TB, stub contender) contender {
	address, port := freeAddress(tb)
	config := writeTemp(tb, "litellm.yaml", fmt.Sprintf(liteLLMConfig, stub.address, benchKey))
	offline := []string{"LITELLM_LOCAL_MODEL_COST_MAP=True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS=True", "HF_HUB_OFFLINE=1", "NO_PROXY=127.0.0.1"}
	return launch(tb, "LiteLLM", address, offline, peer(tb, "python/bin/litellm"), "--config", config, "--host", "127.0.0.1", "--port", port, "--telemetry", "False")
}

func startRouter(tb testing.TB, stub contender) contender {
	address, port := freeAddress(tb)
	_, metricsPort := freeAddress(tb)
	return launch(tb, "vllm-router", address, []string{"NO_PROXY=127.0.0.1"}, peer(tb, "python/bin/vllm-router"), "--worker-urls", "http://"+stub.address,
		"--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1", "--prometheus-port", metricsPort,
		"--policy", "cache_aware", "--log-level", "warning", "--worker-startup-check-interval", "1")
}

func startRig(tb testing.TB, options rig.Options) *rig.Rig {
	if options.Binary = cmp.Or(options.Binary, *binaryFlag); options.Binary == "" {
		options.Binary = filepath.Join(tb.TempDir(), "rekindle")
		if out, err := exec.Command("go", "build", "-o", options.Binary, "rekindle/cmd/rekindle").CombinedOutput(); err != nil {
			tb.Fatalf("go build: %v\n%s", err, out)
		}
	}
	r, err := rig.Start(tb.Context(), options)
	must(tb, err)
	tb.Cleanup(func() { must(tb, r.Close()) })
	return r
}

func rigContender(name string, r *rig.Rig) contender {
	return newContender(name, strings.TrimPrefix(r.URL, "http://"), r.Proxy().PID())
}

// startField returns nginx, rekindle with its defaults, any baseline, and the stub alone.
func startField(tb testing.TB) (field []contender, stub contender) {
	stub = startStub(tb)
	options := rig.Options{Backends: []backend.Config{{URL: "http://" + stub.address}}}
	field = []contender{startNginx(tb, stub), rigContender("rekindle", startRig(tb, options))}
	for _, baseline := range filepath.SplitList(*baselineFlag) {
		options.Binary = baseline
		field = append(field, rigContender(filepath.Base(baseline), startRig(tb, options)))
	}
	return append(field, stub), stub
}

// usage counts nginx's workers too.
func (c contender) usage() (residentMiB, cpuSeconds float64) {
	for _, p := range c.processes {
		if memory, err := p.MemoryInfo(); err == nil {
			residentMiB += float64(memory.RSS) / (1 << 20)
		}
		if times, err := p.Times(); err == nil {
			cpuSeconds += times.User + times.System
		}
	}
	return residentMiB, cpuSeconds
}
