package cache

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"runtime/metrics"
	"slices"
	"sync"
	"testing"
	"time"

	"rekindle/bench/table"

	"golang.org/x/sys/unix"
)

// These measure the disk that holds TMPDIR. bench/table/README.md has the method of those in `make bench`.

const (
	smolBlockBytes = 64 * 23_040 // SmolLM2-135M with f16 KV
	gibBlocks      = 1<<30/smolBlockBytes + 1
	gibBytes       = gibBlocks * smolBlockBytes
)

var noise = sync.OnceValue(func() []byte { return newPrompt(0, 1, 16*smolBlockBytes).kv(0, 1) })

func noiseBlock(i int) ([]byte, error) { return noise()[i%16*smolBlockBytes:][:smolBlockBytes], nil }

func noiseStream() io.Reader {
	blocks := make([]io.Reader, gibBlocks)
	for i := range blocks {
		block, _ := noiseBlock(i)
		blocks[i] = bytes.NewReader(block)
	}
	return io.MultiReader(blocks...)
}

func longChain(seed, blocks int) Chain {
	random, tokens := rand.New(rand.NewPCG(uint64(seed), 6)), make([]int32, blocks*DefaultBlockTokens)
	for i := range tokens {
		tokens[i] = random.Int32N(50_000)
	}
	return Chain{Namespace: Namespace{Fingerprint: "model"}, Tokens: tokens}
}

// chill drops a file from the page cache. Nothing may have it mapped.
func chill(b testing.TB, path string) {
	f, err := os.Open(path)
	must(b, err)
	defer f.Close()
	must(b, f.Sync())
	must(b, unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED))
}

// bytesWritten counts all that this process has passed to write calls.
func bytesWritten(b *testing.B) (written float64) {
	var read float64
	_, err := fmt.Sscanf(string(readFile(b, "/proc/self/io")), "rchar: %f\nwchar: %f", &read, &written)
	must(b, err)
	return written
}

func seconds(work func()) float64 {
	began := time.Now()
	work()
	return time.Since(began).Seconds()
}

// samples are reported as their median, and logged with their range.
type samples map[string][]float64

func (s samples) add(unit string, v float64) { s[unit] = append(s[unit], v) }

func (s samples) median(unit string) float64 {
	return slices.Sorted(slices.Values(s[unit]))[len(s[unit])/2]
}

func (s samples) report(b *testing.B) {
	b.ReportMetric(0, "ns/op")
	var ranges []string
	for unit, values := range s {
		b.ReportMetric(s.median(unit), unit)
		ranges = append(ranges, fmt.Sprintf("%s %.4g–%.4g", unit, slices.Min(values), slices.Max(values)))
	}
	slices.Sort(ranges)
	b.Logf("%q", ranges)
}

// peakHeap samples the bytes of heap objects, garbage included, while work runs.
func peakHeap(work func()) (peak uint64) {
	runtime.GC()
	done := make(chan struct{})
	var sampling sync.WaitGroup
	sampling.Go(func() {
		sample := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
		for {
			metrics.Read(sample)
			peak = max(peak, sample[0].Value.Uint64())
			select {
			case <-done:
				return
			case <-time.After(5 * time.Millisecond):
			}
		}
	})
	work()
	close(done)
	sampling.Wait()
	return peak
}

func writePlainFile(b *testing.B, path string) {
	f, err := os.Create(path)
	must(b, err)
	defer f.Close()
	for i := range gibBlocks {
		block, _ := noiseBlock(i)
		_, err := f.Write(block)
		must(b, err)
	}
	must(b, f.Sync())
}

func readPlainFile(b *testing.B, path string) {
	f, err := os.Open(path)
	must(b, err)
	defer f.Close()
	buffer := make([]byte, smolBlockBytes)
	for range gibBlocks {
		_, err := io.ReadFull(f, buffer)
		must(b, err)
	}
}

// timeGiB writes and reads 1 GiB in the store and in a plain file, by turns.
func timeGiB(b *testing.B, save, load func(*Store) error) samples {
	noise()
	got, plain := samples{}, filepath.Join(b.TempDir(), "plain")
	// Each side's file leaves the page cache once it is timed. A virtual disk may allow a burst, so they take turns to go first.
	timeBoth := func(what string, plainWork func(), storeWork func() *Store) {
		var took, plainTook float64
		sides := []func(){
			func() {
				plainTook = seconds(plainWork)
				chill(b, plain)
			},
			func() {
				var s *Store
				took = seconds(func() { s = storeWork() })
				must(b, s.Close())
				chill(b, kvPath(s))
			},
		}
		first := len(got[what+"/plain"]) % 2
		for _, side := range []int{first, 1 - first} {
			table.TouchMemory(b, 2*gibBytes)
			sides[side]()
		}
		got.add(what+"-MB/s", gibBytes/took/1e6)
		got.add("plain-"+what+"-MB/s", gibBytes/plainTook/1e6)
		got.add(what+"/plain", plainTook/took)
	}
	for range table.Rounds(b, 4) {
		opts := Options{Dir: b.TempDir(), MaxSize: 20 << 30}
		heap := peakHeap(func() {
			timeBoth("write", func() { writePlainFile(b, plain) }, func() *Store {
				s, before := open(b, opts), bytesWritten(b)
				must(b, save(s))
				got.add("disk-B/KV-B", (bytesWritten(b)-before)/gibBytes)
				return s
			})
			for range 2 {
				timeBoth("read", func() { readPlainFile(b, plain) }, func() *Store {
					s := open(b, opts)
					if must(b, load(s)); s.Counters().BytesRead != gibBytes {
						b.Fatalf("%+v", s.Counters())
					}
					return s
				})
			}
		})
		got.add("heap-MiB", float64(heap)/(1<<20))
		must(b, errors.Join(os.Remove(plain), os.RemoveAll(opts.Dir)))
		unix.Sync()
	}
	got.report(b)
	return got
}

func BenchmarkTableStore(b *testing.B) {
	c := longChain(1, gibBlocks)
	got := timeGiB(b, func(s *Store) error { return s.Save(ctx, c, noiseBlock) }, func(s *Store) error {
		_, err := s.Load(ctx, s.Match(c), func(int, []byte) error { return nil })
		return err
	})
	for _, what := range []string{"read", "write"} {
		table.Add(b, table.Row{
			What: "Store " + what + ", 1 GiB, cold page cache", Beside: "a plain file", Unit: "MB/s",
			Ours: got[what+"-MB/s"], Theirs: got["plain-"+what+"-MB/s"],
		})
	}
}

func BenchmarkGiBAsOneSnapshot(b *testing.B) {
	c := longChain(1, gibBlocks)
	timeGiB(b, func(s *Store) error { return s.SaveSnapshot(ctx, c, gibBytes, noiseStream()) },
		func(s *Store) error { return s.LoadSnapshot(ctx, s.MatchSnapshot(c), io.Discard) })
}

// BenchmarkWritesToAFullStore is the hard case for bytes written: short turns, each of which evicts.
// It counts bytes and times nothing, so it runs in memory.
func BenchmarkWritesToAFullStore(b *testing.B) {
	const size = 2 << 30
	for name, tokenBytes := range map[string]int{"f16": 23_040, "q4": 6480} {
		b.Run(name, func(b *testing.B) {
			random, s := rand.New(rand.NewPCG(1, 7)), open(b, Options{Dir: memoryDir(b), MaxSize: size})
			talks, lengths, started := make([]Chain, 8), make([]int, 8), 0
			talk := func(kvBytes int64) {
				for until := s.Counters().BytesWritten + kvBytes; s.Counters().BytesWritten < until; {
					i := random.IntN(len(talks))
					if lengths[i] += 100 + random.IntN(400); lengths[i] > len(talks[i].Tokens) {
						started++
						talks[i], lengths[i] = longChain(started, 32+random.IntN(96)), 500
					}
					c := talks[i]
					c.Tokens = c.Tokens[:lengths[i]]
					must(b, s.Save(ctx, c, func(block int) ([]byte, error) {
						return noise()[:min(64, len(c.Tokens)-64*block)*tokenBytes], nil
					}))
				}
			}
			talk(2 * size)
			disk, kv := bytesWritten(b), s.Counters().BytesWritten
			talk(size)
			samples{
				"disk-B/KV-B": {(bytesWritten(b) - disk) / float64(s.Counters().BytesWritten-kv)},
				"KV/max-size": {float64(heldBytes(b, s)) / size},
				"dropped":     {float64(s.Counters().SavesDropped)},
			}.report(b)
		})
	}
}
