package cache

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"time"

	bolt "go.etcd.io/bbolt"
)

var (
	bucketServings = []byte("servings") // id → storedServing
	bucketNotes    = []byte("notes")    // name → sealed value
)

// commitPause lets a busy proxy's records gather into fewer commits.
const commitPause = 50 * time.Millisecond

type storedServing struct {
	Serving
	PackedCuts []byte `json:"cuts"` // u64 key and u32 length of each
}

func (s *Serving) stored() storedServing {
	packed := make([]byte, 0, 12*len(s.Cuts))
	for _, cut := range s.Cuts {
		packed = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(packed, cut.Key), uint32(cut.Bytes))
	}
	return storedServing{*s, packed}
}

func (stored storedServing) serving() *Serving {
	s := stored.Serving
	for b := stored.PackedCuts; len(b) >= 12; b = b[12:] {
		s.Cuts = append(s.Cuts, Cut{binary.BigEndian.Uint64(b), int(binary.BigEndian.Uint32(b[8:]))})
	}
	return &s
}

func openHistory(path string, maxSize int64, maxAge time.Duration, failed func(string, error)) (*History, error) {
	db, err := openDatabase(path, maxSize, [][]byte{bucketServings, bucketNotes}, nil, failed)
	if err != nil {
		return nil, err
	}
	h := newHistory(maxSize, maxAge)
	h.db, h.failed = db, failed
	// Every record has its own seal, so those read before any damage are good, and are written again.
	if err := db.view(h.read); err != nil && !errors.Is(err, errUnavailable) {
		failed("read prefix records", err)
	}
	h.own.trim()
	return h, nil
}

func (h *History) read(file *handle, tx *bolt.Tx) error {
	if err := checkPages(context.Background(), file.file); err != nil {
		return err
	}
	h.written = file
	err := tx.Bucket(bucketNotes).ForEach(func(k, v []byte) error {
		value, err := unseal(v)
		if err == nil {
			value = bytes.Clone(value)
			h.notes[string(k)] = func() []byte { return value }
		}
		return err
	})
	if err != nil {
		return err
	}
	return tx.Bucket(bucketServings).ForEach(func(k, v []byte) error {
		var stored storedServing
		if err := unsealJSON(v, &stored); err != nil {
			return err
		}
		stored.id = binary.BigEndian.Uint64(k)
		h.lastID = max(h.lastID, stored.id)
		h.own.insert(stored.serving(), keepNone)
		return nil
	})
}

func (h *History) run(ctx context.Context) {
	tick := time.NewTicker(upkeepEvery) // for expiry
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-h.wake:
		case <-tick.C:
		}
		// The pause comes first: it keeps the commit away from the client's next request, too.
		if !pause(ctx, commitPause) {
			return
		}
		h.flush()
	}
}

func (h *History) flush() {
	h.flushing.Lock()
	defer h.flushing.Unlock()
	file, err := h.db.writable()
	all := h.written == nil || file != h.written
	due, notes := h.takeChanges(all)
	if len(due.servings)+len(notes) > 0 {
		if err == nil {
			err = h.db.update(file, false, func(tx *bolt.Tx) error {
				if all { // a commit that failed may have held deletions
					if err := errors.Join(empty(tx, bucketServings), empty(tx, bucketNotes)); err != nil {
						return err
					}
				}
				return writeChanges(tx, due.servings, notes)
			})
		}
		if h.written = file; err != nil {
			h.written = nil
			h.failed("write prefix records", err)
		}
	}
	for _, done := range due.waiting {
		done()
	}
}

func empty(tx *bolt.Tx, bucket []byte) error {
	if err := tx.DeleteBucket(bucket); err != nil {
		return err
	}
	_, err := tx.CreateBucket(bucket)
	return err
}

// takeChanges returns what is to be written; with all, that is everything in memory.
func (h *History) takeChanges(all bool) (changes, map[string]func() []byte) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.own.trim()
	h.heard.trim()
	due, notes := h.changes, map[string]func() []byte{}
	h.changes = newChanges()
	for key, value := range h.notes {
		if all || due.notes[key] {
			notes[key] = value
		}
	}
	for e := h.own.servings.Front(); all && e != nil; e = e.Next() {
		if s := e.Value.(*Serving); !s.Volatile {
			due.servings[s.id] = s
		}
	}
	return due, notes
}

func writeChanges(tx *bolt.Tx, servings map[uint64]*Serving, notes map[string]func() []byte) (err error) {
	bucket := tx.Bucket(bucketServings)
	bucket.FillPercent = 0.9 // ids only grow
	for id, s := range servings {
		if s == nil {
			err = errors.Join(err, bucket.Delete(key64(id)))
		} else {
			err = errors.Join(err, putJSON(bucket, key64(id), s.stored()))
		}
	}
	for key, value := range notes {
		if v := value(); v == nil {
			err = errors.Join(err, tx.Bucket(bucketNotes).Delete([]byte(key)))
		} else {
			err = errors.Join(err, tx.Bucket(bucketNotes).Put([]byte(key), seal(bytes.Clone(v))))
		}
	}
	return err
}

func (h *History) purge(tenant *string) error {
	h.mu.Lock()
	h.own.purge(tenant)
	h.heard.purge(tenant)
	h.mu.Unlock()
	h.flushing.Lock()
	err := h.db.restart()
	h.flushing.Unlock()
	h.flush()
	return err
}
