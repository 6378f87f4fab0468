package report

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"time"

	"github.com/shirou/gopsutil/v4/cpu"
	"github.com/shirou/gopsutil/v4/mem"
)

// Method says how a report's figures came about. What does not apply, or is not known, is empty.
type Method struct {
	Machine  string `json:"machine"` // that rekindle ran on
	Engine   string `json:"engine"`  // its kind and version
	Model    string `json:"model"`
	Trials   int    `json:"trials"`
	Seed     uint64 `json:"seed"`
	Workload string `json:"workload"`
}

type fact struct{ Name, Value string }

func (m Method) facts() []fact {
	facts := []fact{
		{"machine", m.Machine}, {"engine", m.Engine}, {"model", m.Model},
		{"trials", ""}, {"seed", ""}, {"workload", m.Workload},
	}
	if m.Trials > 0 {
		facts[3].Value, facts[4].Value = strconv.Itoa(m.Trials), strconv.FormatUint(m.Seed, 10)
	}
	for i := range facts {
		facts[i].Value = cmp.Or(facts[i].Value, "n/a")
	}
	return facts
}

func (m Method) String() string {
	var parts []string
	for _, f := range m.facts() {
		parts = append(parts, f.Name+": "+f.Value)
	}
	return strings.Join(parts, "; ")
}

// Machine describes this machine's hardware, as far as it can be found out.
func Machine(ctx context.Context) string {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	var parts []string
	if infos, err := cpu.InfoWithContext(ctx); err == nil && len(infos) > 0 && infos[0].ModelName != "" {
		parts = append(parts, strings.TrimSpace(infos[0].ModelName))
	}
	parts = append(parts, fmt.Sprint(runtime.NumCPU(), " cores"))
	if memory, err := mem.VirtualMemoryWithContext(ctx); err == nil {
		parts = append(parts, fmt.Sprint(math.Round(float64(memory.Total)/(1<<30)), " GiB"))
	}
	if gpus, err := exec.CommandContext(ctx, "nvidia-smi", "--query-gpu=name", "--format=csv,noheader").Output(); err == nil {
		for name := range strings.Lines(string(gpus)) {
			parts = append(parts, strings.TrimSpace(name))
		}
	}
	return strings.Join(append(parts, runtime.GOOS+"/"+runtime.GOARCH), ", ")
}
