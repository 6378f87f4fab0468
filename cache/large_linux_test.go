package cache

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
	"time"

	"rekindle/cache/evict"
	"rekindle/cache/internal/boltfile"
)

// These measure a large store, on the disk that holds TMPDIR. docs/figures.md has their results.

const conversationBlocks = 14 // 20 MiB

func saveConversation(s *Store, n int, options ...SaveOption) error {
	id, c := fmt.Sprint("request-", n), longChain(n, conversationBlocks)
	s.NoteRequest(Request{ID: id, Hashes: []PrefixHash{{Key: uint64(n + 1), Bytes: 1}}, Turns: []uint64{uint64(n + 1)}})
	s.NotePrompt(id, c, true)
	return s.Save(ForRequest(ctx, id), c, noiseBlock, options...)
}

func timePurge(b *testing.B, s *Store, n int) float64 {
	return seconds(func() {
		if removed, err := s.PurgeConversation(ctx, fmt.Sprint("request-", n)); err != nil || removed.Blocks != conversationBlocks {
			b.Fatalf("%+v, %v", removed, err)
		}
	})
}

// BenchmarkPurgeOneConversationFromTenGiB purges alone, and then while an engine that cannot wait keeps saving.
func BenchmarkPurgeOneConversationFromTenGiB(b *testing.B) {
	s, got, stored := open(b, Options{MaxSize: 20 << 30}), samples{}, 0
	for ; s.Counters().BytesWritten < 10<<30; stored++ {
		must(b, saveConversation(s, stored))
	}
	for i := range 5 {
		written, size := bytesWritten(b), s.Counters().Bytes
		got.add("alone-s", timePurge(b, s, 100*i))
		got.add("written-MiB", (bytesWritten(b)-written)/(1<<20))
		got.add("given-back-MiB", float64(size-s.Counters().Bytes)/(1<<20))
	}

	running, stop := context.WithCancel(ctx)
	saves := 0
	var engine sync.WaitGroup
	engine.Go(func() {
		for ; running.Err() == nil; saves++ {
			if err := saveConversation(s, stored+saves, DropIfBusy); err != nil {
				b.Error(err)
			}
		}
	})
	defer engine.Wait()
	defer stop()
	for i := range 9 {
		got.add("beside-saves-s", timePurge(b, s, 50*i+1))
	}
	stop()
	engine.Wait()
	got.add("saves-meanwhile", float64(saves))
	got.add("saves-dropped", float64(s.Counters().SavesDropped))
	got.add("copying-the-store-s", seconds(func() { must(b, s.Compact(ctx)) }))
	got.report(b)
}

// crowdedStore has tiny payloads, so it measures records alone. It is built in memory, then copied to the disk.
func crowdedStore(b *testing.B, blocks int) Options {
	const chainBlocks = 20_000
	s := open(b, Options{Dir: memoryDir(b), MaxSize: 20 << 30})
	for i := range blocks / chainBlocks {
		must(b, s.Save(ctx, longChain(i, chainBlocks), func(int) ([]byte, error) { return noise()[:16], nil }))
	}
	opts := Options{Dir: b.TempDir(), MaxSize: s.opts.MaxSize}
	must(b, s.blocks.File.View(func(tx boltfile.Tx) error { return tx.CopyFile(filepath.Join(opts.Dir, "kv.db"), 0o600) }))
	must(b, s.Close())
	must(b, os.RemoveAll(s.Dir()))
	must(b, open(b, opts).Close())
	return opts
}

func liveHeap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

// BenchmarkMillionBlocksBesideATenthOfThat starts each store with a cold page cache. Its times count from before Open.
func BenchmarkMillionBlocksBesideATenthOfThat(b *testing.B) {
	for _, blocks := range []int{100_000, 1_000_000} {
		b.Run(fmt.Sprint(blocks), func(b *testing.B) {
			opts, got, stored := crowdedStore(b, blocks), samples{}, longChain(0, 256)
			lookUp := func(s *Store, c Chain) {
				if s.Match(c).Tokens != len(c.Tokens) {
					b.Fatalf("%+v", s.Counters())
				}
			}
			start := func(round int) { // a function, so that no round keeps the store of the one before in memory
				chill(b, filepath.Join(opts.Dir, "kv.db"))
				var s *Store
				before, fresh := liveHeap(), longChain(1000+round, 16)
				peak := peakHeap(func() {
					began := time.Now()
					var err error
					s, err = Open(opts)
					must(b, err)
					lookUp(s, stored)
					got.add("first-lookup-s", time.Since(began).Seconds())
					must(b, s.Save(ctx, fresh, noiseBlock, DropIfBusy))
					lookUp(s, fresh)
					got.add("first-save-s", time.Since(began).Seconds())
					must(b, s.budget.Prepare(ctx))
					got.add("indexed-s", time.Since(began).Seconds())
				})
				got.add("peak-heap-MiB", (float64(peak)-before)/(1<<20))
				got.add("heap-B/block", (liveHeap()-before)/float64(blocks))
				for range 20 {
					got.add("upkeep-ms", 1000*seconds(func() { must(b, s.budget.Upkeep(ctx)) }))
					got.add("lookup-ms", 1000*seconds(func() { lookUp(s, stored) }))
				}
				if round == 2 {
					must(b, saveConversation(s, 2000))
					got.add("purge-s", timePurge(b, s, 2000))
				}
				must(b, s.Close())
			}
			for round := range 3 {
				start(round)
			}
			got.report(b)
		})
	}
}

// BenchmarkTenMillionBlocksInTheIndex models a store by its eviction index, which is all that it keeps in memory for each block.
func BenchmarkTenMillionBlocksInTheIndex(b *testing.B) {
	const chainBlocks, turns = 100, 2000
	for _, blocks := range []int{1_000_000, 10_000_000} {
		b.Run(fmt.Sprint(blocks), func(b *testing.B) {
			random, got, before, now := rand.New(rand.NewPCG(1, 14)), samples{}, liveHeap(), time.Now()
			index, err := evict.New(evict.Standard)
			must(b, err)
			chain := func(add func(parent uint64, b evict.Block, at time.Time), announce bool) {
				keys := make([]uint64, chainBlocks+1)
				for i := range keys {
					keys[i] = random.Uint64()
				}
				if now = now.Add(time.Second); announce {
					index.Saving(evict.Save{Keys: keys[1:], At: now})
				}
				for i, key := range keys[1:] {
					add(keys[i], evict.Block{Key: key, Size: 1}, now)
				}
			}
			got.add("build-s", seconds(func() {
				for range blocks / chainBlocks {
					chain(index.Restore, false)
				}
				index.Resume(nil, now)
			}))
			got.add("heap-B/block", (liveHeap()-before)/float64(blocks))
			got.add("save-and-evict-µs/block", 1e6/(turns*chainBlocks)*seconds(func() {
				for range turns {
					chain(index.Add, true)
					for index.Size() > int64(blocks) {
						victim, _ := index.Next()
						index.Remove(victim.Key)
					}
				}
			}))
			got.add("expiry-check-µs", 1e6*seconds(func() { index.IdleSince(time.Time{}.AddDate(2000, 0, 0)) }))
			got.report(b)
		})
	}
}
