package cache

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"rekindle/cache/damagetest"
	"rekindle/cache/internal/boltfile"
)

func TestDamagedStoreGivesNoWrongByteAndRecovers(t *testing.T) {
	t.Parallel()
	chains := []prompt{newPrompt(1, 30, 1500), newPrompt(1, 30, 1500).cut(14, 1, 2, 3), newPrompt(2, 500, 10).of("b")}
	snapshot := newPrompt(3, 10, 2000)
	fill := func(s *Store) {
		for _, p := range chains {
			_ = s.Save(ctx, p.Chain, p.block) // the restores show whether it worked
		}
		_ = snapshot.trySnapshot(s)
	}
	restore := func(s *Store) (whole bool) {
		whole = snapshot.restoreSnapshot(t, s) == len(snapshot.Tokens)
		for _, p := range chains {
			s.Recent(p.Namespace, 4)
			whole = p.restore(t, s) == len(p.Tokens) && whole
		}
		return whole
	}
	s := open(t, Options{Dir: memoryDir(t)})
	fill(s)
	for i := range 60 {
		s.History().Record(newRecord("a", "sys", fmt.Sprint(i)))
	}
	must(t, s.Close())
	files := map[string]damagetest.File{}
	for _, name := range []string{"kv.db", "history.db"} {
		files[name] = damagetest.Read(t, filepath.Join(s.Dir(), name))
	}

	outcomes, opts := map[string]int{}, s.opts
	for seed := range faultCount(300, 10_000) {
		random, damage := rand.New(rand.NewPCG(uint64(seed), 9)), damagetest.Damages[seed%len(damagetest.Damages)]
		name, running := "kv.db", random.IntN(4) == 0
		if !running && random.IntN(8) == 0 {
			name = "history.db"
		}
		must(t, os.RemoveAll(opts.Dir))
		must(t, os.Mkdir(opts.Dir, 0o700))
		for name, file := range files {
			file.Write(t, filepath.Join(opts.Dir, name))
		}
		spoil := func() { files[name].With(damage, random).Write(t, filepath.Join(opts.Dir, name)) }
		if !running {
			spoil()
		}
		s, err := Open(opts)
		must(t, err)
		if running {
			exclusively(t, s, spoil)
		}
		whole := restore(s)
		if n := len(lastBackends(s, "sys", "never sent")); n > 1 {
			t.Error("the history has a prompt that was never sent")
		}
		recovered := false
		// Each round of requests finds a damaged block or file, and stores it again.
		for round := 0; round < 4 && !recovered; round++ {
			fill(s)
			recovered = restore(s)
		}
		switch {
		case s.blocks.File.Replaced.Load()+s.history.File.Replaced.Load() > 0:
			outcomes["file rebuilt"]++
		case whole:
			outcomes["nothing lost"]++
		default:
			outcomes["blocks lost"]++
		}
		if s.Close(); !recovered || t.Failed() {
			t.Fatalf("seed %d, %s in %s, running %v: recovered %v, %+v", seed, damage.Name, name, running, recovered, s.Counters())
		}
	}
	t.Log(outcomes)
	if len(outcomes) != 3 {
		t.Error("the damage misses some of its targets")
	}
}

func TestCycleAmongPagesIsAMiss(t *testing.T) {
	s := open(t, Options{})
	p := newPrompt(1, 800, 10).save(t, s)
	var root int
	must(t, s.blocks.File.View(func(tx boltfile.Tx) error {
		root = int(tx.Bucket([]byte("nodes")).Root())
		return nil
	}))
	file, err := os.OpenFile(kvPath(s), os.O_WRONLY, 0)
	must(t, err)
	defer file.Close()
	// A page has a header of 16 bytes, and each child's id is the second half of an element of 16.
	page := readFile(t, kvPath(s))[root*boltfile.PageBytes:][:boltfile.PageBytes]
	for i := range int(binary.NativeEndian.Uint16(page[10:])) {
		copy(page[16+16*i+8:], page[:8])
	}
	exclusively(t, s, func() {
		_, err = file.WriteAt(page, int64(root*boltfile.PageBytes))
		must(t, err)
		p.expect(t, s, 0)
	})
	p.save(t, s).expect(t, s, 800)
}
