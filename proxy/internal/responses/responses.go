// Package responses keeps what is known of each Responses reply: whose it is, which
// engine made it and, if the config allows, its text. Each is one compressed file, or stays in memory.
//
// Invariants:
//
//   - A tenant finds only its own records, and only its own make room for its new ones.
//   - A record holds its whole conversation, so removing one never breaks another.
//   - A damaged record is a missing one.
package responses

import (
	"container/list"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/klauspost/compress/zstd"
	"github.com/tidwall/gjson"

	"rekindle/internal/portable"
)

// Record is one response. Input and Response are JSON, and are empty if the text was not kept.
type Record struct {
	Backend  string // that gave the response its id; empty if rekindle did
	Input    []byte // the items of the conversation before it
	Response []byte
}

// Store is safe for concurrent use.
type Store struct {
	dir    string
	limit  int64
	maxAge time.Duration
	// Memory has the records that are not to reach the disk. What removes from the Store removes from it too. It has no dir and no Memory.
	Memory *Store

	mu      sync.Mutex
	files   map[string]*list.Element // of *file, by name
	tenants map[string]*tenant       // by folder
}

type tenant struct {
	folder string
	bytes  int64
	files  list.List // the least recently used first
}

type file struct {
	owner *tenant
	name  string
	size  int64
	used  time.Time
	// packed is the content of a record in memory.
	packed []byte
}

// memoryLimit bounds what a tenant's records take in memory.
const memoryLimit = 64 << 20

// diskBlock is what the smallest file takes.
const diskBlock = 4 << 10

func onDisk(size int64) int64 { return (size/diskBlock + 1) * diskBlock }

// Folder is where a cache directory has its responses.
const Folder = "responses"

// Open gives each tenant limit bytes under dir, which is made when the first record comes.
// Expire removes those that have gone unused for maxAge, unless that is 0.
func Open(dir string, limit int64, maxAge time.Duration) *Store {
	s := newStore(dir, limit, maxAge)
	s.Memory = newStore("", memoryLimit, maxAge)
	var found []*file
	paths, _ := fs.Glob(os.DirFS(dir), "*/*") // the pattern is valid
	for _, path := range paths {
		if info, err := os.Stat(filepath.Join(dir, path)); err == nil {
			found = append(found, &file{s.tenant(filepath.Dir(path)), info.Name(), onDisk(info.Size()), info.ModTime(), nil})
		}
	}
	slices.SortFunc(found, func(a, b *file) int { return a.used.Compare(b.used) })
	for _, f := range found {
		s.add(f)
	}
	return s
}

func newStore(dir string, limit int64, maxAge time.Duration) *Store {
	return &Store{dir: dir, limit: limit, maxAge: maxAge, files: map[string]*list.Element{}, tenants: map[string]*tenant{}}
}

// digest turns a name that a client or an engine chose into one that is safe in a path.
func digest(name string) string {
	sum := sha256.Sum256([]byte(name))
	return hex.EncodeToString(sum[:16])
}

func (s *Store) tenant(folder string) *tenant {
	if s.tenants[folder] == nil {
		s.tenants[folder] = &tenant{folder: folder}
	}
	return s.tenants[folder]
}

func (s *Store) path(f *file) string { return filepath.Join(s.dir, f.owner.folder, f.name) }

func (s *Store) add(f *file) {
	s.files[f.name] = f.owner.files.PushBack(f)
	f.owner.bytes += f.size
}

func (s *Store) remove(e *list.Element) error {
	f := e.Value.(*file)
	f.owner.files.Remove(e)
	f.owner.bytes -= f.size
	delete(s.files, f.name)
	if s.dir == "" {
		return nil
	}
	return portable.RemoveIfThere(s.path(f))
}

func (s *Store) find(tenantName, id string) *list.Element {
	if e := s.files[digest(id)]; e != nil && e.Value.(*file).owner.folder == digest(tenantName) {
		return e
	}
	return nil
}

// The frame's checksum is what shows damage. Neither constructor can fail with these options.
var (
	encoder = sync.OnceValue(func() *zstd.Encoder {
		e, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(true))
		return e
	})
	decoder = sync.OnceValue(func() *zstd.Decoder {
		d, _ := zstd.NewReader(nil, zstd.WithDecoderMaxMemory(2<<30))
		return d
	})
)

// Put adds or replaces a record, and removes the tenant's least recently used ones to make room.
func (s *Store) Put(tenantName, id string, r Record) error {
	text := fmt.Appendf(nil, `{"version":1,"backend":%s`, strconv.Quote(r.Backend))
	if r.Response != nil {
		text = fmt.Appendf(text, `,"response":%s,"input":%s`, r.Response, r.Input)
	}
	packed := encoder().EncodeAll(append(text, '}'), nil)

	s.mu.Lock()
	defer s.mu.Unlock()
	f := &file{s.tenant(digest(tenantName)), digest(id), onDisk(int64(len(packed))), time.Now(), nil}
	if f.size > s.limit {
		return fmt.Errorf("it takes %d bytes, and a tenant may keep %d", f.size, s.limit)
	}
	var err error
	if old := s.files[f.name]; old != nil {
		if old.Value.(*file).owner != f.owner { // vLLM lets a client choose its response's id
			return errors.New("another tenant has a response with this id")
		}
		err = s.remove(old)
	}
	for err == nil && f.owner.bytes+f.size > s.limit {
		err = s.remove(f.owner.files.Front())
	}
	if err == nil && s.dir == "" {
		f.packed = slices.Clone(packed) // without the encoder's spare room
		s.add(f)
		return nil
	}
	if err == nil {
		err = os.MkdirAll(filepath.Dir(s.path(f)), 0o700)
	}
	if err != nil {
		return err
	}
	s.add(f)
	if err := os.WriteFile(s.path(f), packed, 0o600); err != nil {
		return errors.Join(err, s.remove(s.files[f.name]))
	}
	return nil
}

// Get finds a record, and counts that as a use.
func (s *Store) Get(tenantName, id string) (r Record, found bool) {
	text, err := decoder().DecodeAll(s.read(tenantName, id), nil)
	if err != nil || gjson.GetBytes(text, "version").Int() != 1 {
		return r, false
	}
	r.Backend = gjson.GetBytes(text, "backend").Str
	if response := gjson.GetBytes(text, "response"); response.Exists() {
		r.Response, r.Input = []byte(response.Raw), []byte(gjson.GetBytes(text, "input").Raw)
	}
	return r, true
}

func (s *Store) read(tenantName, id string) []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.find(tenantName, id)
	if e == nil {
		return nil
	}
	f := e.Value.(*file)
	f.used = time.Now()
	f.owner.files.MoveToBack(e)
	if s.dir == "" {
		return f.packed
	}
	_ = os.Chtimes(s.path(f), f.used, f.used) // at worst it goes early after a restart
	packed, _ := os.ReadFile(s.path(f))       // what cannot be read is missing
	return packed
}

// Delete removes a record, if there is one.
func (s *Store) Delete(tenantName, id string) error {
	if s.Memory != nil {
		_ = s.Memory.Delete(tenantName, id) // only a disk can fail
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if e := s.find(tenantName, id); e != nil {
		return s.remove(e)
	}
	return nil
}

// Purge removes the records of the tenants given or, with none, of all.
func (s *Store) Purge(tenantNames ...string) error {
	return s.removeWhile(func(f *file) bool {
		return len(tenantNames) == 0 || slices.ContainsFunc(tenantNames, func(name string) bool { return digest(name) == f.owner.folder })
	})
}

// Expire removes the records that are too old at now.
func (s *Store) Expire(now time.Time) error {
	return s.removeWhile(func(f *file) bool { return s.maxAge > 0 && now.Sub(f.used) > s.maxAge })
}

// removeWhile goes through each tenant's records from the least recently used.
func (s *Store) removeWhile(goes func(*file) bool) (err error) {
	if s.Memory != nil {
		err = s.Memory.removeWhile(goes)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, t := range s.tenants {
		for e := t.files.Front(); e != nil && goes(e.Value.(*file)); e = t.files.Front() {
			err = errors.Join(err, s.remove(e))
		}
	}
	return err
}
