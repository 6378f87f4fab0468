package supervise

import (
	"context"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"rekindle/backend"
	"rekindle/backend/openai"
	"rekindle/cache"
)

// maybeSaving is a plain adapter that claims to save when told to.
type maybeSaving struct {
	backend.Adapter
	saves *atomic.Bool
}

func (m maybeSaving) WhyNotSaving() string {
	if m.saves.Load() {
		return ""
	}
	return "it has no slots"
}

// launchBed has a command that notes the variable EXTRA at each start: "saving" or "plain" from Launch, or else "none".
type launchBed struct {
	*testing.T
	env    backend.Env
	saves  atomic.Bool
	starts string
}

func newLaunchBed(t *testing.T, script string, onDemand bool) *launchBed {
	store, err := cache.Open(cache.Options{Dir: t.TempDir(), MaxSize: cache.MinSize})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { store.Close() })
	bed, config := &launchBed{T: t, starts: filepath.Join(t.TempDir(), "starts")}, fakeEngine(t)
	config.OnDemand = onDemand
	config.Command = append([]string{"sh", "-c", `echo "${EXTRA:-none}" >>"$0"; ` + script + ` exec "$@"`, bed.starts}, config.Command...)
	bed.env = backend.Env{Config: config, Store: store, Persist: true, Log: slog.New(slog.DiscardHandler)}
	return bed
}

// up returns once the engine is up, with what stops it.
func (bed *launchBed) up() (*Backend, func()) {
	engine := openai.Engine
	engine.New = func(env backend.Env) backend.Adapter { return maybeSaving{openai.Engine.New(env), &bed.saves} }
	engine.Launch = func(c backend.Config, _ string, persist bool) backend.Command {
		return backend.Command{Args: c.Command, Env: []string{map[bool]string{true: "EXTRA=saving", false: "EXTRA=plain"}[persist]}}
	}
	b := Watch(bed.env, Options{Engines: []backend.Engine{engine}})
	ctx, cancel := context.WithCancel(bed.Context())
	ended, onDemand := make(chan struct{}), bed.env.Config.OnDemand
	go func() {
		defer close(ended)
		if onDemand {
			_ = b.Run(ctx, func() {})
		}
	}()
	stop := func() {
		cancel()
		<-ended
		b.Close()
	}
	bed.Cleanup(stop)
	await(bed.T, b, isUp)
	return b, stop
}

func (bed *launchBed) wantStarts(want ...string) {
	bed.Helper()
	text, _ := os.ReadFile(bed.starts)
	if got := strings.Fields(string(text)); !slices.Equal(got, want) {
		bed.Errorf("the starts were %v, want %v", got, want)
	}
}

func TestAnEngineThatCannotSaveGetsItsOwnCacheBackUntilItCan(t *testing.T) {
	for _, onDemand := range []bool{false, true} {
		bed := newLaunchBed(t, "", onDemand)
		for _, saves := range []bool{false, false, true, true} {
			bed.saves.Store(saves)
			_, stop := bed.up()
			stop()
		}
		bed.wantStarts("saving", "plain", "plain", "plain", "saving")
	}
}

func TestACommandThatRefusesTheExtrasRunsAsItIs(t *testing.T) {
	for _, onDemand := range []bool{false, true} {
		bed := newLaunchBed(t, `[ -z "$EXTRA" ] || { echo "error: cannot use EXTRA"; exit 1; };`, onDemand)
		bed.up()
		bed.wantStarts("saving", "none")
	}
}

func TestALeftoverIsAdoptedOnlyWithTheSameExtras(t *testing.T) {
	bed := newLaunchBed(t, "", false)
	bed.saves.Store(true)
	running, _ := bed.up()
	bed.env.Config.OnDemand = true // so that these start nothing
	for _, persist := range []bool{true, false} {
		bed.env.Persist = persist
		next := Watch(bed.env, Options{Engines: running.engines})
		if found, same := next.Leftover(); !found || same != persist {
			t.Errorf("with persist %t: found %t, the same %t", persist, found, same)
		}
		next.Close()
	}
}
