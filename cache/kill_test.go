package cache

import (
	"bufio"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"testing"
	"time"
)

var allFaults = flag.Bool("all-faults", false, "run the full count of each fault, as `make faults` does")

func faultCount(short, all int) int {
	if *allFaults {
		return all
	}
	return short
}

// The tenant "churn" is always over its quota. Nothing of the other's is ever evicted.
func killedOptions(dir string) Options {
	return Options{Dir: dir, MaxSize: 16 << 20, Quotas: map[string]int64{"churn": 6 << 20}}
}

func keptPrompt(n int) prompt { return newPrompt(n/4, 3+5*(n%4), 500) }

func churnPrompt(n int) prompt { return newPrompt(n, 8+n%29, 70_000).of("churn") }

func init() { children["writer"] = writeUntilKilled }

// writeUntilKilled prints each step before it takes it, so a later line means that the step is committed.
func writeUntilKilled() {
	first, _ := strconv.Atoi(os.Args[2])
	fmt.Println("open", first)
	s, err := Open(killedOptions(os.Args[1]))
	step := func(name string, n int, take func() error) {
		if err != nil {
			panic(err)
		}
		fmt.Println(name, n)
		err = take()
	}
	for n := first; ; n++ {
		kept, churn := keptPrompt(n), churnPrompt(n)
		step("save", n, func() error {
			s.History().Record(newRecord("a", fmt.Sprint(n)))
			s.history.Flush()
			return errors.Join(s.Save(ctx, kept.Chain, kept.block), kept.trySnapshot(s))
		})
		step("evicting-save", n, func() error { return s.Save(ctx, churn.Chain, churn.block) })
		step("evicting-snapshot", n, func() error { return churn.trySnapshot(s) })
		if n%3 == 0 {
			step("compact", n, func() error { return s.Compact(ctx) })
		}
		if n%4 == 0 {
			step("purge", n, func() error { return s.budget.Purge(ctx, new("churn")) })
		}
		if n%5 == 0 {
			step("evict", n, func() error {
				s.SetQuotas(map[string]int64{"churn": 1})
				defer s.SetQuotas(s.opts.Quotas)
				return s.budget.Upkeep(ctx)
			})
		}
	}
}

// killWriter kills a writer soon after it has begun some steps, and returns the step that it was in.
func killWriter(t *testing.T, dir string, first int, random *rand.Rand) (step string, n int) {
	writer := exec.Command(os.Args[0], dir, strconv.Itoa(first))
	writer.Env, writer.Stderr = append(os.Environ(), childVariable+"=writer"), os.Stderr
	out, err := writer.StdoutPipe()
	must(t, err)
	must(t, writer.Start())
	for lines, left := bufio.NewScanner(out), random.IntN(12); lines.Scan(); left-- {
		_, err := fmt.Sscan(lines.Text(), &step, &n)
		must(t, err)
		if left == 0 {
			time.Sleep(time.Duration(random.Int64N(int64(50*time.Microsecond) << random.IntN(9))))
			must(t, writer.Process.Kill())
		}
	}
	if err := writer.Wait(); writer.ProcessState.Sys().(syscall.WaitStatus).Signal() != syscall.SIGKILL {
		t.Fatalf("the writer ended by itself: %v", err)
	}
	return step, n
}

// The page cache outlives a killed process, so memory tests this as well as a disk does.
func TestKillLosesNothingCommitted(t *testing.T) {
	t.Parallel()
	const killsPerStore = 10
	random, killedIn := rand.New(rand.NewPCG(8, 8)), map[string]int{}
	for range faultCount(30, 1000) / killsPerStore {
		dir, first := memoryDir(t), random.IntN(1000)
		next := first // all before it is committed
		for range killsPerStore {
			step, n := killWriter(t, dir, next, random)
			if killedIn[step]++; step == "open" || step == "save" {
				next = n
			} else {
				next = n + 1
			}
			s := open(t, killedOptions(dir))
			for n := first; n < next; n++ {
				p := keptPrompt(n)
				p.expect(t, s, len(p.Tokens))
				p.expectSnapshot(t, s, len(p.Tokens))
				if lastBackends(s, fmt.Sprint(n)) != "a" {
					t.Fatalf("killed in %s: prefix record %d is lost", step, n)
				}
			}
			churnPrompt(n).restore(t, s)
			churnPrompt(n).restoreSnapshot(t, s)
			checkWhole(t, s)
			// A file that was killed while it was first laid out holds nothing, and is begun again.
			if v, err := s.Verify(ctx); err != nil || v.Damaged > 0 || (next > first && s.Counters().Errors > 0) || dirBytes(t, dir) > s.opts.MaxSize {
				t.Fatalf("killed in %s: %+v, %+v, %v", step, v, s.Counters(), err)
			}
			must(t, s.Close())
		}
		must(t, os.RemoveAll(dir))
	}
	t.Logf("killed in: %v", killedIn)
}
