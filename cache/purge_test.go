package cache

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"
)

// chat is a conversation whose messages are runs of tokens, served as the proxy and an adapter would.
type chat struct {
	prompt
	hashes    []PrefixHash
	systemEnd int
	hybrid    bool // it takes snapshots too
	rowless   bool // it takes only snapshots
}

func newChat(systemTokens int) chat {
	c := chat{prompt: newPrompt(0, 0, 512), systemEnd: systemTokens}
	return c.with(1, systemTokens)
}

// with adds a message. Those of different seeds share no token.
func (c chat) with(seed, tokens int) chat {
	c.prompt = c.cut(len(c.Tokens), newPrompt(seed, tokens, 0).Tokens...)
	h := NewPrefixHasher(c.Namespace.Tenant, c.Namespace.Fingerprint, fmt.Sprint(c.Tokens))
	c.hashes = append(slices.Clip(c.hashes), h.EndPart())
	return c
}

func (c chat) begin(s *Store, id string) context.Context {
	s.NoteRequest(Request{ID: id, Tenant: c.Namespace.Tenant, Salt: c.Namespace.Salt, Model: "asked for", Hashes: c.hashes, Turns: collect(c.hashes, func(h PrefixHash) uint64 { return h.Key })})
	s.NotePrompt(id, c.Chain, true)
	return ForRequest(ctx, id)
}

// ask serves the chat's prompt, and returns it with a reply of 6 tokens.
func (c chat) ask(t testing.TB, s *Store, id string, replySeed int) chat {
	t.Helper()
	mine, replied := c.begin(s, id), c.with(replySeed, 6)
	if c.hybrid || c.rowless {
		for _, p := range []prompt{c.cut(c.systemEnd), c.turns(), replied.turns()} {
			state := p.kv(0, len(p.Tokens))
			must(t, s.SaveSnapshot(mine, p.Chain, int64(len(state)), bytes.NewReader(state)))
		}
	}
	if !c.rowless {
		must(t, s.Save(mine, replied.Chain, replied.block))
	}
	s.History().Record(&PrefixRecord{Backend: "b", Tenant: c.Namespace.Tenant, Fingerprint: c.Namespace.Fingerprint, At: time.Now(), Hashes: c.hashes})
	return replied
}

// reach is how much of the chat the store could restore.
func (c chat) reach(s *Store) int {
	if c.hybrid || c.rowless {
		return max(s.MatchSnapshot(c.Chain).Tokens, s.MatchSnapshot(c.turns().Chain).Tokens)
	}
	return s.Match(c.Chain).Tokens
}

func filesIn(t testing.TB, dir string) (all []byte) {
	must(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			all = append(all, readFile(t, path)...)
		}
		return err
	}))
	return all
}

func (b *testBucket) content(t testing.TB) (all []byte) {
	for name, size := range b.objects(t, "") {
		data := make([]byte, size)
		must(t, b.Get(ctx, name, 0, data))
		all = append(all, data...)
	}
	return all
}

// traces counts the chat's tokens from a position on of which data has the KV, or the id beside its neighbour's.
func (c chat) traces(data []byte, from int) (found int) {
	for i := from; i < len(c.Tokens); i++ {
		for _, needle := range [][]byte{c.kv(i, i+1), c.turns().kv(i, i+1), appendTokens(nil, c.Tokens[i-1:i+1])} {
			if bytes.Contains(data, needle) {
				found++
				break
			}
		}
	}
	return found
}

func forEachKindOfModel(t *testing.T, prove func(*testing.T, chat)) {
	for _, kind := range []string{"dense", "hybrid", "rowless"} {
		c := newChat(14)
		c.hybrid, c.rowless = kind == "hybrid", kind == "rowless"
		t.Run(kind, func(t *testing.T) { prove(t, c) })
	}
}

func TestAnyRequestsIDPurgesItsWholeConversationAndNoOther(t *testing.T) {
	forEachKindOfModel(t, func(t *testing.T, system chat) {
		for _, id := range []string{"first", "retry", "second", "edit"} {
			s := open(t, Options{Dir: memoryDir(t)})
			opening := system.with(10, 7)
			first := opening.ask(t, s, "first", 11)
			other := system.with(20, 7).ask(t, s, "other", 21)
			second, edit := first.with(13, 5).ask(t, s, "second", 14), first.with(15, 9).ask(t, s, "edit", 16)
			retry := opening.ask(t, s, "retry", 12)
			ahead := second.with(17, 8) // a next turn that nobody has tied to a request
			ahead.save(t, s)
			s = reopen(t, s)
			if second.traces(filesIn(t, s.Dir()), 14) == 0 {
				t.Fatal("the search finds nothing even before the purge")
			}
			removed, err := s.PurgeConversation(ctx, id)
			must(t, err)
			files := filesIn(t, s.Dir())
			for _, c := range []chat{retry, ahead, edit} {
				if n := c.traces(files, 14); n > 0 || c.reach(s) != 14 {
					t.Errorf("by %s: %d tokens are still in the files, and %d can be restored, want the 14 of the system prompt", id, n, c.reach(s))
				}
			}
			if other.reach(s) != len(other.Tokens) || removed.Blocks == 0 || removed.KeptTokens < 12 || removed.KeptTokens > 14 {
				t.Errorf("by %s: %+v, and the other conversation has %d tokens", id, removed, other.reach(s))
			}
			if len(s.History().Latest(9)) != 1 || len(s.History().Last(second.hashes)) != 1 || len(s.History().Last(other.hashes)) != 2 {
				t.Errorf("by %s: the prefix records are %+v", id, s.History().Latest(9))
			}
			_, err = reopen(t, s).PurgeConversation(ctx, "first")
			refused(t, err, `knows no request "first"`)
		}
	})
}

func TestConversationsWithTheSameFirstRequestArePurgedApart(t *testing.T) {
	forEachKindOfModel(t, func(t *testing.T, system chat) {
		for _, theirReply := range []int{11, 12} { // the same as mine, or another
			for _, together := range []bool{false, true} {
				s, opening := open(t, Options{Dir: memoryDir(t)}), system.with(10, 7)
				first := opening.ask(t, s, "my first", 11)
				if together {
					opening.ask(t, s, "their early first", theirReply)
				}
				second := first.with(13, 9).ask(t, s, "my second", 14)
				theirs := opening.ask(t, s, "their first", theirReply).with(20, 9).ask(t, s, "their second", 21)
				s = reopen(t, s)
				again := first.with(13, 9).ask(t, s, "regenerated", 15)
				third, edit := second.with(16, 5).ask(t, s, "my third", 17), second.with(18, 5).ask(t, s, "edit", 19)
				theirs = theirs.with(22, 5).ask(t, s, "their third", 23)

				removed, err := s.PurgeConversation(ctx, "my third")
				must(t, err)
				for _, c := range []chat{again, third, edit} {
					if n := c.traces(filesIn(t, s.Dir()), len(first.Tokens)); n > 0 {
						t.Errorf("%d of my tokens are left", n)
					}
				}
				if theirs.reach(s) != len(theirs.Tokens) || s.Purged("their third") || removed.SameOpening == 0 {
					t.Errorf("%+v, and the other conversation has %d of %d tokens", removed, theirs.reach(s), len(theirs.Tokens))
				}
				_, err = s.PurgeConversation(ctx, "their second")
				must(t, err)
				if holdings, err := s.List(ctx); err != nil || len(holdings) > 0 {
					t.Errorf("after both purges the store has %+v, %v", holdings, err)
				}
			}
		}
	})
}

func TestPurgeTakesASystemPromptThatOnlyItsConversationUses(t *testing.T) {
	forEachKindOfModel(t, func(t *testing.T, system chat) {
		s := open(t, Options{Dir: memoryDir(t)})
		mine := system.with(10, 7).ask(t, s, "mine", 11)
		theirs := mine
		theirs.prompt, theirs.hashes = mine.of("another tenant"), []PrefixHash{{Key: 1}}
		theirs = theirs.ask(t, s, "theirs", 12)
		_, err := s.PurgeConversation(ctx, "mine")
		must(t, err)
		if mine.reach(s) != 0 || theirs.reach(s) != len(theirs.Tokens) {
			t.Errorf("%d of its own tokens are left, and %d of the other tenant's", mine.reach(s), theirs.reach(s))
		}
	})
}

func TestPurgeKeepsAPrefixThatOnlyAPinOrAnUnknownOrShortConversationShares(t *testing.T) {
	system := newChat(12)
	for name, share := range map[string]func(*Store){
		"a pin":                        func(s *Store) { must(t, s.Pin(ctx, "team", system.Chain)) },
		"one from before the log":      func(s *Store) { system.with(20, 7).save(t, s) },
		"one with no block of its own": func(s *Store) { system.with(20, 2).begin(s, "short") },
		"a bare system prompt": func(s *Store) {
			s.NoteRequest(Request{ID: "bare", Hashes: system.hashes, Shared: true})
			s.NotePrompt("bare", system.Chain, true)
		},
	} {
		s := open(t, Options{Dir: memoryDir(t)})
		system.save(t, s)
		share(s)
		mine := system.with(10, 7).ask(t, s, "mine", 11)
		_, err := s.PurgeConversation(ctx, "mine")
		must(t, err)
		if mine.reach(s) != 12 {
			t.Errorf("beside %s, %d tokens are left, want 12", name, mine.reach(s))
		}
	}
}

func TestTextCompletionsAreTiedByTheirTokens(t *testing.T) {
	s := open(t, Options{Dir: memoryDir(t)})
	ask := func(c chat, id string, replySeed int) chat {
		c.hashes = c.hashes[len(c.hashes)-1:] // one part, which grows
		return c.ask(t, s, id, replySeed)
	}
	document := newChat(12)
	ask(document, "document", 5)
	other := ask(document.with(20, 7), "other", 21)
	second := ask(ask(document.with(10, 7), "first", 11).with(12, 5), "second", 13)
	third := ask(second.with(14, 5), "third", 15)
	_, err := s.PurgeConversation(ctx, "second")
	must(t, err)
	if third.reach(s) != 12 || other.reach(s) != len(other.Tokens) || len(s.History().Latest(9)) != 2 {
		t.Errorf("%d tokens are left, %d of the other's, and %d records", third.reach(s), other.reach(s), len(s.History().Latest(9)))
	}
}

func TestPurgeOfAPromptThatAllOthersBeginWithTakesNoneOfThem(t *testing.T) {
	s := open(t, Options{Dir: memoryDir(t)})
	start := newChat(1)
	other := start.with(20, 9)
	other.hashes = other.hashes[1:]
	start.ask(t, s, "start", 11)
	other = other.ask(t, s, "other", 21)
	_, err := s.PurgeConversation(ctx, "start")
	must(t, err)
	other.expect(t, s, len(other.Tokens))
}

func TestRandomConversationsThatRunAtOnceArePurgedOneByOne(t *testing.T) {
	forEachKindOfModel(t, func(t *testing.T, system chat) {
		s := open(t, Options{Dir: memoryDir(t)})
		turns := make([][]chat, 6)
		var talking sync.WaitGroup
		for i := range turns {
			talking.Go(func() {
				random, seed := rand.New(rand.NewPCG(uint64(i), 1)), 100*(i+1)
				next := system.with(seed, 1+random.IntN(9))
				for turn := range 8 {
					turns[i] = append(turns[i], next.ask(t, s, fmt.Sprint(i, "-", turn), seed+2*turn+1))
					next = turns[i][random.IntN(len(turns[i]))].with(seed+2*turn+2, 1+random.IntN(9))
				}
			})
		}
		talking.Wait()
		for i := range turns {
			_, err := s.PurgeConversation(ctx, fmt.Sprint(i, "-", i))
			must(t, err)
			for j := range turns {
				for _, c := range turns[j] {
					want := len(c.Tokens)
					if j <= i {
						want = min(14, 14*(len(turns)-1-i))
					}
					if c.reach(s) != want {
						t.Fatalf("after purge %d, a turn of conversation %d has %d tokens, want %d", i, j, c.reach(s), want)
					}
				}
			}
		}
		if holdings, err := s.List(ctx); err != nil || len(holdings) > 0 {
			t.Errorf("the store still has %+v, %v", holdings, err)
		}
	})
}

func TestASaveOnItsWayDoesNotPutBackWhatWasPurged(t *testing.T) {
	for name, purge := range map[string]func(*Store) error{
		"conversation": func(s *Store) error { _, err := s.PurgeConversation(ctx, "first"); return err },
		"model":        func(s *Store) error { _, err := s.PurgeModel(ctx, "a model"); return err },
		"tenant":       func(s *Store) error { return s.Purge(ctx, new("")) },
	} {
		s := open(t, Options{Dir: memoryDir(t)})
		first := newChat(4).with(10, 7).ask(t, s, "first", 11)
		queued, streaming := first.with(12, 5), first.with(13, 5)
		streaming.Namespace = streaming.Namespace.WithVariant("adapter") // so that it builds on nothing that the purge takes
		late := queued.begin(s, "queued")
		purged := false
		must(t, s.Save(streaming.begin(s, "streaming"), streaming.Chain, func(i int) ([]byte, error) {
			if !purged {
				purged = true
				must(t, purge(s))
			}
			return streaming.block(i)
		}))
		must(t, s.Save(late, queued.Chain, queued.block))
		if queued.reach(s)+streaming.reach(s) != 0 || s.Counters().Errors != 0 {
			t.Errorf("after the purge of the %s, the saves stored %d and %d tokens", name, queued.reach(s), streaming.reach(s))
		}
		if again := queued.ask(t, s, "new", 14); again.reach(s) != len(again.Tokens) {
			t.Errorf("after the purge of the %s, a new request is not saved", name)
		}
	}
}

func TestConversationsPurgeReachesTheBucketAndCanBeRepeatedAfterItsFailure(t *testing.T) {
	forEachKindOfModel(t, func(t *testing.T, system chat) {
		for _, evicted := range []bool{false, true} {
			b := newBucket(t)
			s := b.join(t, uploadAtClose)
			mine, other := system.with(10, 7).ask(t, s, "mine", 11), system.with(20, 7).ask(t, s, "other", 21)
			s = reopen(t, s) // one pack has both
			if evicted {
				s.SetQuotas(map[string]int64{"": 1})
				must(t, s.budget.Upkeep(ctx))
			}
			b.noPuts.Store(true)
			if _, err := s.PurgeConversation(ctx, "mine"); !errors.Is(err, errDown) || mine.reach(s) > 14 || mine.traces(b.content(t), 14) == 0 {
				t.Fatalf("with the bucket down: %v, and %d tokens can be restored", err, mine.reach(s))
			}
			b.noPuts.Store(false)
			_, err := s.PurgeConversation(ctx, "mine")
			must(t, err)
			must(t, s.Close())
			fresh := b.join(t, uploadAtClose)
			if n := mine.traces(b.content(t), 14); n > 0 || mine.reach(fresh) > 14 || len(fresh.History().Last(mine.hashes)) != 1 {
				t.Errorf("the bucket still has %d tokens' KV, and gives %d", n, mine.reach(fresh))
			}
			if system.rowless {
				other.turns().expectSnapshot(t, fresh, len(other.Tokens))
			} else {
				other.expect(t, fresh, len(other.Tokens))
			}
		}
	})
}

func ofModel(c chat, fingerprint, label string) chat {
	c.Namespace.Fingerprint, c.Namespace.Label = fingerprint, label
	return c.with(10, 7)
}

func TestModelIsPurgedByAnyNameThatAUserKnows(t *testing.T) {
	for _, name := range []string{"/models/old.gguf", "old.gguf", "asked for", "ABC123"} {
		b := newBucket(t)
		s := b.join(t, uploadAtClose)
		system := newChat(14)
		system.hybrid = true
		old := ofModel(system, "abc123def", "/models/old.gguf").ask(t, s, "old", 11)
		kept := ofModel(newChat(14), "abc999", "new").with(30, 9)
		kept.Tokens = newPrompt(40, 20, 0).Tokens
		kept.save(t, s)
		must(t, s.Pin(ctx, "team", old.Chain))
		s = reopen(t, s)
		_, err := s.PurgeModel(ctx, name)
		must(t, err)
		if n := old.traces(append(filesIn(t, s.Dir()), b.content(t)...), 1); n > 0 || len(s.Pins())+len(s.History().Latest(9)) > 0 {
			t.Errorf("by %q: %d tokens are left, with the pins %v", name, n, s.Pins())
		}
		kept.expect(t, s, 20)
		kept.expect(t, b.join(t, uploadAtClose), 20)
	}
}

func TestModelThatOnlyTheBucketHasIsPurged(t *testing.T) {
	b, p := newBucket(t), newPrompt(1, 8, 64)
	p.Namespace.Salt = "pepper"
	b.seed(t, func(s *Store) { p.save(t, s) })
	s := b.join(t, uploadAtClose)
	_, err := s.PurgeModel(ctx, "a model")
	if must(t, err); len(b.objects(t, "")) != 0 {
		t.Errorf("the bucket has %v", b.objects(t, ""))
	}
	p.expect(t, s, 0)
}

func TestUnknownOrAmbiguousNameRemovesNothing(t *testing.T) {
	s := open(t, Options{})
	one, two := ofModel(newChat(4), "abc123d", "one").ask(t, s, "1", 11), ofModel(newChat(4), "abc123e", "two").ask(t, s, "2", 11)
	for name, complaint := range map[string]string{"three": `no model "three".*"one".*"two"`, "": "no model", "abc": "no model", "abc123": "several", "asked for": "several"} {
		_, err := s.PurgeModel(ctx, name)
		refused(t, err, complaint)
	}
	_, err := s.PurgeConversation(ctx, "")
	refused(t, err, "knows no request")
	one.expect(t, s, len(one.Tokens))
	two.expect(t, s, len(two.Tokens))
}

func TestRequestsAreRememberedWithinTheHistorysSize(t *testing.T) {
	s, system := open(t, Options{Dir: memoryDir(t), MaxSize: MinSize}), newChat(400)
	for i := range 3000 {
		system.with(10+i, 4).begin(s, fmt.Sprint(i))
		system.with(5, 4).begin(s, fmt.Sprint("the same again ", i%1500))
		if i%50 == 0 {
			s.history.Flush()
		}
	}
	s = reopen(t, s)
	if size, limit := s.history.File.Size(), s.history.File.Limit(); size > limit {
		t.Errorf("history.db has %d bytes, and may have %d", size, limit)
	}
	_, err := s.PurgeConversation(ctx, "0")
	refused(t, err, "knows no request")
	_, err = s.PurgeConversation(ctx, "2999")
	must(t, err)
}

func TestStoreTellsAnEvictedPromptFromOneThatWasNeverSaved(t *testing.T) {
	s := open(t, Options{Dir: memoryDir(t), MaxSize: 4 << 20})
	newChat(14).with(10, 7).ask(t, s, "saved", 11)
	unsaved := newChat(14).with(20, 7)
	unsaved.begin(s, "unsaved")
	saved, lost := s.History().Latest(1)[0], &PrefixRecord{At: time.Now(), Hashes: unsaved.hashes}
	if s.Evicted(saved) {
		t.Error("evicted, from a store that has evicted nothing")
	}
	flood(t, s, "")
	s = reopen(t, s)
	if !s.Evicted(saved) || s.Evicted(lost) {
		t.Errorf("evicted: %v of the saved prompt and %v of the other", s.Evicted(saved), s.Evicted(lost))
	}
}

func TestPinIsStaleOnceNoBackendHasItsModel(t *testing.T) {
	s := open(t, Options{})
	must(t, s.Pin(ctx, "team", newPrompt(1, 8, 64).save(t, s).Chain))
	for i, step := range []struct {
		do   func()
		want PinState
	}{
		{func() {}, PinReady},
		{func() { s.NoteModel("a", "1", Model{Label: "a model", Fingerprints: []string{"model"}}) }, PinReady},
		{func() { s.NoteModel("b", "1", Model{Label: "a model", Fingerprints: []string{"another engine's"}}) }, PinReady},
		{func() { s.NoteModel("a", "2", Model{Label: "a model", Fingerprints: []string{"new weights"}}) }, PinStale},
		{func() { s.NoteModel("a", "3", Model{Label: "a model", Fingerprints: []string{"model"}}) }, PinReady},
		{func() { s.NoteModel("a", "4", Model{Label: "another file", Fingerprints: []string{"other"}}) }, PinStale},
		{func() { s.NoteModel("a", "4", Model{Label: "a model", Fingerprints: []string{"model"}}) }, PinReady}, // so it serves several
		{func() { s.NoteModel("a", "5", Model{Label: "another file", Fingerprints: []string{"other"}}) }, PinReady},
		{func() { s.SetQuotas(map[string]int64{"": 1}); s.opts.Quotas = map[string]int64{"": 1} }, PinOverLimit},
		{func() { s.opts.Quotas = nil }, PinPartial},
		{func() { s.NoteBackends([]string{"b"}) }, PinStale},
	} {
		step.do()
		s = reopen(t, s)
		if pins, err := s.ListPins(ctx); err != nil || pins[0].State != step.want {
			t.Fatalf("after step %d: %+v, %v, want %s", i, pins, err, step.want)
		}
	}
}

func TestCheckDirMakesNothing(t *testing.T) {
	s, other := open(t, Options{}), t.TempDir()
	must(t, os.WriteFile(filepath.Join(other, "notes.txt"), nil, 0o600))
	missing := filepath.Join(other, "cahce")
	if CheckDir(s.Dir()) != nil || CheckDir(missing) == nil || CheckDir(other) == nil || dirBytes(t, other) != 0 {
		t.Errorf("a store: %v; a missing directory: %v; another: %v", CheckDir(s.Dir()), CheckDir(missing), CheckDir(other))
	}
}
