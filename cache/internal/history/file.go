package history

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"rekindle/cache/internal/boltfile"
)

var (
	bucketRecords = []byte("servings") // id → Stored
	bucketNotes   = []byte("notes")    // key → sealed value
)

const (
	// commitDelay gathers a busy proxy's records into fewer commits, and keeps a commit away from the client's next request.
	commitDelay = 50 * time.Millisecond
	expireEvery = 10 * time.Second
)

// Open reads the file at path, or begins one.
func Open(path string, maxSize int64, maxAge time.Duration, failed func(string, error)) (*History, error) {
	file, err := boltfile.Open(boltfile.Options{Path: path, MaxSize: maxSize, Buckets: [][]byte{bucketRecords, bucketNotes}, Failed: failed})
	if err != nil {
		return nil, err
	}
	h := New(maxSize, maxAge)
	h.File = file
	// Every record has its own seal, so those read before any damage are good, and are written again.
	h.written, err = file.Writable(context.Background())
	if err == nil {
		err = file.View(h.read)
	}
	if err != nil && !errors.Is(err, boltfile.ErrUnavailable) {
		failed("read prefix records", err)
	}
	h.own.trim()
	return h, nil
}

func (h *History) read(tx boltfile.Tx) error {
	err := tx.Bucket(bucketNotes).ForEach(func(k, v []byte) error {
		value, err := boltfile.Unseal(bytes.Clone(v))
		if err == nil {
			key, value := currentKey(string(k), value), currentValue(string(k), value)
			h.notes[key] = func() []byte { return value }
			if key != string(k) {
				h.written = nil // the file is written anew, without the old keys
			}
		}
		return err
	})
	if err != nil {
		return err
	}
	return tx.Bucket(bucketRecords).ForEach(func(k, v []byte) error {
		var stored Stored
		if err := boltfile.UnsealJSON(v, &stored); err != nil {
			return err
		}
		stored.id = binary.BigEndian.Uint64(k)
		h.lastID = max(h.lastID, stored.id)
		h.own.insert(unpack(&stored), false)
		return nil
	})
}

// Run commits in the background until ctx ends.
func (h *History) Run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
		case <-h.wake:
		case <-time.After(expireEvery):
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(commitDelay):
			h.Flush()
		}
	}
}

// Flush commits what has changed.
func (h *History) Flush() {
	h.flushing.Lock()
	defer h.flushing.Unlock()
	file, err := h.File.Writable(context.Background())
	all := h.written == nil || file != h.written
	due := h.takeChanges(all)
	if len(due.records)+len(due.notes) > 0 {
		if err == nil {
			err = file.Update(func(tx boltfile.Tx) error { return due.write(tx, all) })
		}
		h.written = file
		if err != nil {
			h.written = nil
			h.File.Failed("write prefix records", err)
		}
	}
	for _, done := range due.waiting {
		done()
	}
}

// takeChanges returns what is to be written. With all, that is everything in memory.
func (h *History) takeChanges(all bool) changes {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.own.trim()
	h.shared.trim()
	due := h.changes
	h.changes = newChanges()
	if !all {
		return due
	}
	maps.Copy(due.notes, h.notes)
	for e := h.own.records.Front(); e != nil; e = e.Next() {
		if r := e.Value.(*Record); !r.Volatile {
			due.records[r.id] = r
		}
	}
	return due
}

func (c changes) write(tx boltfile.Tx, all bool) (err error) {
	if all { // start from nothing, because a commit that failed may have held deletions
		if err := errors.Join(emptyBucket(tx, bucketRecords), emptyBucket(tx, bucketNotes)); err != nil {
			return err
		}
	}
	records, notes := tx.Bucket(bucketRecords), tx.Bucket(bucketNotes)
	records.FillPercent, notes.FillPercent = 0.9, 0.9 // ids only grow, and so do the keys of most notes
	for id, r := range c.records {
		if r == nil {
			err = errors.Join(err, records.Delete(boltfile.Key(id)))
		} else {
			err = errors.Join(err, boltfile.PutJSON(records, boltfile.Key(id), r.pack()))
		}
	}
	for key, value := range c.notes {
		if v := value(); v == nil {
			err = errors.Join(err, notes.Delete([]byte(key)))
		} else {
			err = errors.Join(err, notes.Put([]byte(key), boltfile.Seal(bytes.Clone(v))))
		}
	}
	return err
}

func emptyBucket(tx boltfile.Tx, name []byte) error {
	if err := tx.DeleteBucket(name); err != nil {
		return err
	}
	_, err := tx.CreateBucket(name)
	return err
}

// Purge removes one tenant's records and notes or, given nil, everyone's. It writes a new file, so that none stays in a free page.
func (h *History) Purge(tenant *string) error {
	return h.purge(func(r *Record) bool { return tenant == nil || r.Tenant == *tenant }, notesOf(tenant)...)
}

// PurgeRecords is Purge for the records that are chosen by their fingerprint and the key of their last hash. All Hints go too.
func (h *History) PurgeRecords(goes func(fingerprint string, end uint64) bool) error {
	return h.purge(func(r *Record) bool { return goes(r.Fingerprint, r.Hashes[len(r.Hashes)-1].Key) }, string(Hints))
}

func (h *History) purge(goes func(*Record) bool, notePrefixes ...string) error {
	h.mu.Lock()
	h.own.purge(goes)
	h.shared.purge(goes)
	for key := range h.notes {
		if slices.ContainsFunc(notePrefixes, func(prefix string) bool { return strings.HasPrefix(key, prefix) }) {
			h.deleteNote(key)
		}
	}
	h.mu.Unlock()
	h.flushing.Lock()
	err := h.File.Reset()
	h.flushing.Unlock()
	h.Flush()
	return err
}
