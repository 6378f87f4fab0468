package cache

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"rekindle/cache/s3"
	"rekindle/cache/s3/s3test"
)

var (
	stopSeaweed = func() {}
	seaweed     = sync.OnceValues(func() (*s3test.Server, error) {
		server, err := s3test.Start()
		if err == nil {
			stopSeaweed = server.Stop
		}
		return server, err
	})
)

// The names of objects, as format.go gives them.
const packFolder, dataSuffix, indexSuffix = "v1/", ".pack", ".index"

// testBucket is a folder of its own in a real SeaweedFS, with faults to switch on.
type testBucket struct {
	*s3.Bucket
	down, noPuts        atomic.Bool
	delay               atomic.Int64 // of each read of data
	gets, getting, peak atomic.Int64
}

func newBucket(t testing.TB) *testBucket {
	server, err := seaweed()
	must(t, err)
	config := server.Config
	config.Prefix = fmt.Sprintf("%016x", rand.Uint64())
	bucket, err := s3.New(config)
	must(t, err)
	t.Cleanup(bucket.Close)
	return &testBucket{Bucket: bucket}
}

var errDown = errors.New("the bucket is down")

func (b *testBucket) Get(ctx context.Context, name string, offset int64, into []byte) error {
	if strings.HasSuffix(name, dataSuffix) {
		b.gets.Add(1)
		if now := b.getting.Add(1); now > b.peak.Load() {
			b.peak.Store(now)
		}
		defer b.getting.Add(-1)
		select {
		case <-ctx.Done():
		case <-time.After(time.Duration(b.delay.Load())):
		}
	}
	return b.Bucket.Get(ctx, name, offset, into)
}

func (b *testBucket) Put(ctx context.Context, name string, size int64, r io.Reader) error {
	if b.down.Load() || b.noPuts.Load() {
		return errDown
	}
	return b.Bucket.Put(ctx, name, size, r)
}

func (b *testBucket) List(ctx context.Context, prefix, after string, visit func(string, int64)) error {
	if b.down.Load() {
		return errDown
	}
	return b.Bucket.List(ctx, prefix, after, visit)
}

// objects returns the sizes of those whose names end in suffix.
func (b *testBucket) objects(t testing.TB, suffix string) map[string]int64 {
	sizes := map[string]int64{}
	must(t, b.Bucket.List(ctx, "", "", func(name string, size int64) {
		if strings.HasSuffix(name, suffix) {
			sizes[name] = size
		}
	}))
	return sizes
}

// damage rewrites the objects whose names end in suffix; nil deletes one.
func (b *testBucket) damage(t testing.TB, suffix string, edit func([]byte) []byte) {
	for name, size := range b.objects(t, suffix) {
		data := make([]byte, size)
		must(t, b.Bucket.Get(ctx, name, 0, data))
		if data = edit(data); data == nil {
			must(t, b.Delete(ctx, name))
		} else {
			must(t, b.Put(ctx, name, int64(len(data)), bytes.NewReader(data)))
		}
	}
}

// join opens an empty store on the bucket.
func (b *testBucket) join(t testing.TB, edits ...func(*SharedOptions)) *Store {
	shared := SharedOptions{Bucket: b, Timeout: 20 * time.Second, Interval: 20 * time.Millisecond}
	for _, edit := range edits {
		edit(&shared)
	}
	return open(t, Options{Dir: memoryDir(t), MaxSize: 4 << 30, Shared: shared})
}

func uploadAtClose(o *SharedOptions) { o.Interval = time.Hour }

// seed fills the bucket from a store that then goes away.
func (b *testBucket) seed(t testing.TB, fill func(*Store)) {
	s := b.join(t, uploadAtClose)
	fill(s)
	must(t, s.Close())
}

func awaitUploads(t testing.TB, s *Store) {
	t.Helper()
	eventually(t, "the uploads are done", func() bool { return s.Counters().Shared.PendingUploads == 0 })
}

func (p prompt) awaitMatch(t testing.TB, s *Store, tokens int) {
	t.Helper()
	eventually(t, "the match has its length", func() bool { return s.Match(p.Chain).Tokens == tokens })
}

func TestEmptyStoreRestoresFromTheBucketWhatTheDiskWouldGive(t *testing.T) {
	b, random := newBucket(t), rand.New(rand.NewPCG(1, 4))
	var blocks, snapshots []prompt
	for range 2 {
		b.seed(t, func(s *Store) {
			for range 40 {
				blocks = append(blocks, randomEdit(random, blocks).save(t, s))
				snapshots = append(snapshots, randomEdit(random, blocks).snapshot(t, s))
			}
		})
	}
	s := b.join(t, uploadAtClose)
	for i := range 150 {
		p := randomEdit(random, blocks)
		p.expect(t, s, longestShared(blocks, p))
		p.expectSnapshot(t, s, furthestSnapshot(snapshots, p))
		p.of("stranger").expect(t, s, 0)
		if i%5 == 0 { // so that later matches begin on the disk
			blocks = append(blocks, p.save(t, s))
		}
	}
	if c := s.Counters(); c.Errors != 0 || c.Shared.BytesFetched == 0 {
		t.Errorf("%+v %+v", c, c.Shared)
	}
}

func TestBlocksTravelInLargePacksAndAreFetchedInParallel(t *testing.T) {
	b := newBucket(t)
	p, q := newPrompt(1, 1000, 70_000), newPrompt(2, 9, 1<<20)
	b.seed(t, func(s *Store) { p.save(t, s); q.snapshot(t, s) })
	if packs := b.objects(t, dataSuffix); len(packs) != 2 {
		t.Errorf("packs: %v", packs)
	}
	b.delay.Store(int64(50 * time.Millisecond))
	s := b.join(t)
	p.expect(t, s, 1000)
	if b.gets.Load() > 20 || b.peak.Load() < 4 {
		t.Errorf("250 blocks took %d requests, %d at once", b.gets.Load(), b.peak.Load())
	}
	q.expectSnapshot(t, s, 9)
	p.cut(400).save(t, s)
	if got, err := loadScattered(s, s.Match(p.Chain), 9999); err != nil || !slices.Equal(got, p.kv(0, 1000)) {
		t.Errorf("LoadInto gave %d bytes from the disk and the bucket, or wrong ones: %v", len(got), err)
	}
}

func TestRunningStoreLearnsOfNewPacksAndUploadsOnlyWhatIsMissing(t *testing.T) {
	b, p := newBucket(t), newPrompt(1, 24, 1000)
	first, second := b.join(t), b.join(t)
	p.cut(16).save(t, first)
	p.awaitMatch(t, second, 16)
	if local := second.Match(p.Chain).Local(); local.Tokens != 0 {
		t.Errorf("%d tokens are said to be on the empty disk", local.Tokens)
	}
	p.save(t, second)
	awaitUploads(t, second)
	if c := second.Counters(); c.BytesWritten != 24_000 || c.Shared.BytesUploaded != 8000 {
		t.Errorf("%+v %+v", c, c.Shared)
	}
	p.awaitMatch(t, first, 24)
	p.expect(t, first, 24)
	if fetched := first.Counters().Shared.BytesFetched; fetched != 8000 {
		t.Errorf("fetched %d bytes", fetched)
	}
}

func TestPrefixRecordsReachOtherStoresButVolatileOnesDoNot(t *testing.T) {
	b := newBucket(t)
	first, second := b.join(t), b.join(t)
	volatile := newRecord("a", "secret")
	volatile.Volatile = true
	second.History().Record(newRecord("b", "sys"))
	first.History().Record(volatile)
	first.History().Record(newRecord("a", "sys", "q"))
	eventually(t, "the record arrives", func() bool { return lastBackends(second, "sys", "q") == SharedBackend+SharedBackend })
	if got := lastBackends(second, "secret") + lastBackends(reopen(t, first), "sys", "q"); got != "aa" {
		t.Errorf("served on %q", got)
	}
}

func TestBucketIsUsedOnlyWhenItBeatsPrefill(t *testing.T) {
	b, p := newBucket(t), newPrompt(1, 100, 10_000)
	b.seed(t, func(s *Store) {
		s.ObservePrefill("model", 1e9, time.Second)
		p.save(t, s)
	})
	s := b.join(t)
	p.expect(t, s, 0) // by the uploader's rate
	s.ObservePrefill("model", 100, 300*time.Millisecond)
	p.awaitMatch(t, s, 100)
	b.delay.Store(int64(time.Second))
	eventually(t, "the slow bucket is declined", func() bool { return p.restore(t, s) == 0 })
	b.delay.Store(0)
	p.awaitMatch(t, s, 100)
	if c := s.Counters(); c.Shared.Declined < 2 || c.Errors != 0 {
		t.Errorf("%+v %+v", c, c.Shared)
	}
}

func TestStalledBucketCostsOneRequestItsDeadline(t *testing.T) {
	b, p := newBucket(t), newPrompt(1, 16, 1000)
	b.seed(t, func(s *Store) { p.save(t, s) })
	s := b.join(t, func(o *SharedOptions) { o.Timeout = 500 * time.Millisecond })
	p.cut(8).save(t, s)
	p.awaitMatch(t, s, 16)
	b.delay.Store(int64(time.Hour))
	p.expect(t, s, 8)
	if m := s.Match(p.Chain); m.Tokens != 8 || s.Counters().Errors == 0 {
		t.Errorf("the next match has %d tokens: %+v", m.Tokens, s.Counters())
	}
	b.delay.Store(0)
	eventually(t, "the bucket is used again", func() bool { return p.restore(t, s) == 16 })
}

func TestTricklingBucketIsGivenUp(t *testing.T) {
	b, p := newBucket(t), newPrompt(1, 4*60, 100)
	b.seed(t, func(s *Store) {
		for end := 4; end <= len(p.Tokens); end += 4 { // a pack, and so a request, for each block
			p.cut(end).save(t, s)
			s.tier.Upload(ctx, false)
		}
	})
	s := b.join(t, func(o *SharedOptions) { o.Timeout = time.Second })
	p.awaitMatch(t, s, 240)
	b.delay.Store(int64(600 * time.Millisecond))
	if got := p.restore(t, s); got == 240 {
		t.Error("the load waited for every block")
	}
}

func TestAbsentBucketIsAMissAndGetsItsUploadsLater(t *testing.T) {
	b, p := newBucket(t), newPrompt(1, 8, 1000)
	b.down.Store(true)
	s := b.join(t)
	p.expect(t, s, 0)
	p.save(t, s).expect(t, s, 8)
	if c := s.Counters(); c.Shared.Reachable || c.Errors == 0 || c.PendingSaves != 0 || c.Shared.PendingUploads != 1 {
		t.Errorf("%+v %+v", c, c.Shared)
	}
	b.noPuts.Store(true)
	b.down.Store(false)
	eventually(t, "the bucket lists", func() bool { return s.Counters().Shared.Reachable })
	before := s.Counters().Errors
	eventually(t, "an upload fails", func() bool { return s.Counters().Errors > before })
	b.noPuts.Store(false)
	awaitUploads(t, s)
	p.expect(t, b.join(t), 8)
}

func TestDamagedPackIsAMissAndIsUploadedAgain(t *testing.T) {
	flip := func(data []byte) []byte { data[len(data)-100] ^= 1; return data }
	for name, c := range map[string]struct {
		suffix string
		edit   func([]byte) []byte
		left   int
	}{
		"flipped data":    {dataSuffix, flip, 12},
		"truncated data":  {dataSuffix, func(data []byte) []byte { return data[:len(data)/2] }, 0},
		"missing data":    {dataSuffix, func([]byte) []byte { return nil }, 0},
		"flipped index":   {indexSuffix, flip, 0},
		"truncated index": {indexSuffix, func(data []byte) []byte { return data[:5] }, 0},
	} {
		t.Run(name, func(t *testing.T) {
			b, p := newBucket(t), newPrompt(1, 16, 1000)
			b.seed(t, func(s *Store) { p.save(t, s) })
			b.damage(t, c.suffix, c.edit)
			s := b.join(t)
			p.restore(t, s)
			p.expect(t, s, c.left)
			if s.Counters().Errors != 1 {
				t.Errorf("%+v", s.Counters())
			}
			p.save(t, s)
			awaitUploads(t, s)
			p.expect(t, b.join(t), 16)
		})
	}
}

func TestExpiryEmptiesTheBucketOfAllButOtherPeoplesObjects(t *testing.T) {
	b, p := newBucket(t), newPrompt(1, 8, 1000)
	orphan := fmt.Sprintf("%s%016x-%016x-%016x%s", packFolder, time.Now().UnixNano(), 1, 2, dataSuffix)
	for _, name := range []string{packFolder + "notes.txt", orphan} {
		must(t, b.Put(ctx, name, 1, strings.NewReader("x")))
	}
	b.seed(t, func(s *Store) { p.save(t, s) })
	s := b.join(t, func(o *SharedOptions) { o.MaxAge = time.Second })
	eventually(t, "the packs expire", func() bool { return len(b.objects(t, "")) == 1 })
	if p.expect(t, s, 0); len(b.objects(t, ".txt")) != 1 || s.Counters().Errors != 0 {
		t.Errorf("left: %v, %+v", b.objects(t, ""), s.Counters())
	}
}

func TestPrefixInUseOutlivesItsFirstPack(t *testing.T) {
	b, p := newBucket(t), newPrompt(1, 8, 1000)
	s := b.join(t, func(o *SharedOptions) { o.MaxAge = 2 * time.Second })
	p.save(t, s)
	awaitUploads(t, s)
	for first := range b.objects(t, dataSuffix) {
		eventually(t, "the first pack expires", func() bool {
			p.save(t, s)
			return len(b.objects(t, first)) == 0
		})
	}
	must(t, s.Close())
	p.expect(t, b.join(t), 8)
}

func TestBucketOverItsSizeLosesItsOldestPacks(t *testing.T) {
	b := newBucket(t)
	s := b.join(t, func(o *SharedOptions) { o.MaxSize = 250_000 })
	for i := range 5 {
		newPrompt(i, 10, 10_000).save(t, s)
		awaitUploads(t, s)
	}
	eventually(t, "the bucket fits", func() bool { return len(b.objects(t, dataSuffix)) == 2 })
	fresh := b.join(t)
	newPrompt(2, 10, 10_000).expect(t, fresh, 0)
	newPrompt(3, 10, 10_000).expect(t, fresh, 10)
}

func TestPurgeReachesTheBucket(t *testing.T) {
	b, tenant := newBucket(t), "a"
	gone, kept := newPrompt(1, 8, 1000).of(tenant), newPrompt(1, 8, 1000).of("b")
	b.seed(t, func(s *Store) { gone.save(t, s); kept.save(t, s) })
	s, other := b.join(t, uploadAtClose), b.join(t)
	gone.expect(t, other, 8)
	unsent := newPrompt(2, 8, 1000).of(tenant).save(t, s)
	b.down.Store(true)
	if err := s.Purge(ctx, &tenant); !errors.Is(err, errDown) {
		t.Errorf("a purge that missed the bucket gave %v", err)
	}
	b.down.Store(false)
	must(t, s.Purge(ctx, &tenant))
	gone.expect(t, s, 0)
	kept.expect(t, s, 8)
	s = reopen(t, s)
	unsent.expect(t, s, 0)
	eventually(t, "the other store forgets the pack", func() bool { return other.Counters().Shared.Blocks == 2 })
	if left := b.objects(t, ""); len(left) != 2 {
		t.Errorf("left: %v", left)
	}
	must(t, s.Purge(ctx, nil))
	if left := b.objects(t, ""); len(left) != 0 {
		t.Errorf("left: %v", left)
	}
}
