package cache

import (
	"bytes"
	"errors"
	"io/fs"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"rekindle/cache/damagetest"
	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/boltfile"
)

// conversations share their first block, as those of one system prompt do.
func conversations(n, blocks, tokenBytes int) (all []prompt) {
	for i := range n {
		all = append(all, newPrompt(0, 4, tokenBytes).cut(4, newPrompt(1+i, 4*(blocks-1), tokenBytes).Tokens...))
	}
	return all
}

// lostShare is the part of the conversations' tokens that the store does not give back, once it has dealt with any damage.
func lostShare(t *testing.T, s *Store, all []prompt) float64 {
	t.Helper()
	_, err := s.Verify(ctx)
	must(t, err)
	lost, total := 0, 0
	for _, p := range all {
		lost, total = lost+len(p.Tokens)-s.Match(p.Chain).Tokens, total+len(p.Tokens)
	}
	return float64(lost) / float64(total)
}

// With -all-faults the store has 1 GiB. Half of the bits are in bbolt's own pages, which are a far smaller part of it.
func TestOneFlippedBitCostsLittleOfAStore(t *testing.T) {
	t.Parallel()
	all := conversations(faultCount(50, 200), faultCount(10, 40), faultCount(1<<10, 34<<10))
	s := open(t, Options{Dir: memoryDir(t), MaxSize: 2 << 30})
	for _, p := range all {
		p.save(t, s)
	}
	must(t, s.Close())
	sound := damagetest.Read(t, kvPath(s))
	var losses []float64
	for seed := range faultCount(100, 200) {
		spoil := []damagetest.Damage{damagetest.Damages[0], damagetest.BitInAPage}[seed%2]
		sound.With(spoil, rand.New(rand.NewPCG(uint64(seed), 11))).Write(t, kvPath(s))
		s, err := Open(s.opts)
		must(t, err)
		losses = append(losses, lostShare(t, s, all))
		if *allFaults {
			t.Logf("seed %d, %s: %.2f%% lost", seed, spoil.Name, 100*losses[seed])
		}
		p := all[seed%len(all)]
		p.expect(t, s, s.Match(p.Chain).Tokens)
		must(t, s.Close())
	}
	slices.Sort(losses)
	// A bit in the block that all conversations share costs them all, and in the small store that block is 16 times as likely to be hit.
	percentile := faultCount(96, 99)
	median, high, worst := losses[len(losses)/2], losses[len(losses)*percentile/100-1], losses[len(losses)-1]
	t.Logf("of %d bits, the median cost %.2f%%, the %dth percentile %.2f%% and the worst %.2f%%", len(losses), 100*median, percentile, 100*high, 100*worst)
	if high > 0.05 || worst == 0 {
		t.Error("want some loss, and at most 5% at that percentile")
	}
}

func TestAStoreWhoseFirstPagesAreGoneIsRebuiltWhole(t *testing.T) {
	all, large := conversations(5, 4, 100), newPrompt(9, 10, blocks.PieceBytes/2)
	s := open(t, Options{})
	for _, p := range all {
		p.save(t, s)
	}
	large.snapshot(t, s)
	must(t, s.Close())
	file := readFile(t, kvPath(s))
	clear(file[:2*boltfile.PageBytes])

	// As after a kill during the repair: the damaged file is still there, beside a part of its content.
	must(t, os.Remove(kvPath(s)))
	s = open(t, s.opts)
	all[0].save(t, s)
	must(t, s.Close())
	must(t, os.WriteFile(kvPath(s)+boltfile.DamagedSuffix, file, 0o600))

	s = open(t, s.opts)
	if lost := lostShare(t, s, all); lost > 0 {
		t.Errorf("%.0f%% is lost", 100*lost)
	}
	large.expectSnapshot(t, s, 10)
	checkWhole(t, s)
	if _, err := os.Stat(filepath.Join(s.Dir(), "kv.db"+boltfile.DamagedSuffix)); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the damaged file is still there: %v", err)
	}
}

func TestEitherMetaPageIsEnough(t *testing.T) {
	for page := range 2 {
		s := open(t, Options{})
		first := newPrompt(1, 8, 100).save(t, s)
		newPrompt(2, 8, 100).save(t, s)
		must(t, s.Close())
		file := readFile(t, kvPath(s))
		file[page*boltfile.PageBytes+79] ^= 1 // the last byte of its checksum
		must(t, os.WriteFile(kvPath(s), file, 0o600))
		s = open(t, s.opts)
		first.expect(t, s, 8)
		newPrompt(3, 8, 100).save(t, s).expect(t, s, 8)
		if checkWhole(t, s); s.blocks.File.Replaced.Load() != 0 {
			t.Errorf("with meta page %d damaged, the file was begun again", page)
		}
	}
}

// damagedCopy returns a closed store of these prompts, and its KV file without the meta pages.
func damagedCopy(t *testing.T, opts Options, all []prompt) (Options, []byte) {
	s := open(t, opts)
	for _, p := range all {
		p.save(t, s)
	}
	must(t, s.Close())
	file := readFile(t, kvPath(s))
	clear(file[:2*boltfile.PageBytes])
	must(t, os.Remove(kvPath(s)))
	return s.opts, file
}

// stallingLog blocks the writer that logs a message.
type stallingLog struct {
	message          string
	reached, release chan struct{}
}

func (l stallingLog) Write(line []byte) (int, error) {
	if bytes.Contains(line, []byte(l.message)) {
		close(l.reached)
		<-l.release
	}
	return len(line), nil
}

func TestRequestsAreServedDuringARepair(t *testing.T) {
	all := conversations(5, 4, 100)
	opts, file := damagedCopy(t, Options{}, all)
	must(t, os.WriteFile(filepath.Join(opts.Dir, "kv.db"), file, 0o600))
	log := stallingLog{"repaired kv.db", make(chan struct{}), make(chan struct{})} // which the repair logs before it ends
	opts.Log = slog.New(slog.NewTextHandler(log, nil))
	s := open(t, opts)
	finish := sync.OnceFunc(func() { close(log.release) })
	defer finish()
	<-log.reached
	for _, p := range all {
		p.expect(t, s, len(p.Tokens))
	}
	late := newPrompt(9, 8, 100)
	must(t, s.Save(ctx, late.Chain, late.block, DropIfBusy))
	if dropped := s.Counters().SavesDropped; dropped != 1 {
		t.Errorf("%d saves were dropped", dropped)
	}
	finish()
	late.save(t, s).expect(t, s, 8)
	checkWhole(t, s)
}

// The older meta page describes a tree whose pages the purge has made holes.
func TestEitherMetaPageIsEnoughAfterAPurge(t *testing.T) {
	for page := range 2 {
		s := open(t, Options{Dir: memoryDir(t)})
		gone, kept := newPrompt(1, 8, 5000).of("a").save(t, s), newPrompt(2, 8, 5000).save(t, s)
		must(t, s.Purge(ctx, new("a")))
		must(t, s.Close())
		file := readFile(t, kvPath(s))
		file[page*boltfile.PageBytes+79] ^= 1 // the last byte of its checksum
		must(t, os.WriteFile(kvPath(s), file, 0o600))
		s = open(t, s.opts)
		newPrompt(3, 8, 5000).save(t, s).expect(t, s, 8)
		kept.expect(t, s, 8)
		gone.expect(t, s, 0)
		checkWhole(t, s)
	}
}
