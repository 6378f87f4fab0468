// Package record writes the proxy's traffic as a trace in the Mooncake format:
// for each request its time, its lengths and an id for each block of 512 tokens.
//
// Invariants: no text is written, and ids are keyed with a salt that is kept
// apart from the trace. Equal ids mean an equal prefix, also across restarts.
// No request waits for the file: what the queue cannot take is dropped and counted.
package record

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	mathrand "math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"rekindle/cache"
	"rekindle/proxy/stats"
)

const (
	queueLength = 4096
	// tailBytes is how much of an earlier trace is read again, for the ids that it used.
	tailBytes = 32 << 20
	saltBytes = 32
)

// request is what is kept of a finished request.
type request struct {
	Arrived time.Time
	Hashes  []cache.PrefixHash
	// The engine's counts. Without a PromptTokens above 0, the length is estimated.
	PromptTokens, OutputTokens int
}

type line struct {
	Timestamp    int64    `json:"timestamp"` // milliseconds
	InputLength  int      `json:"input_length"`
	OutputLength int      `json:"output_length"`
	HashIDs      []uint64 `json:"hash_ids"`
}

// Recorder appends to one trace. It is safe for concurrent use.
type Recorder struct {
	file    *os.File
	origin  time.Time // of the trace's clock; zero until the first request of a new trace
	namer   *namer
	log     *slog.Logger
	written sync.WaitGroup

	mu    sync.Mutex
	queue chan request // nil once closed
	lost  int
}

// Open starts a trace, or goes on with one. The salt file is made on first use.
func Open(path, saltPath string, log *slog.Logger) (*Recorder, error) {
	salt, err := loadSalt(saltPath)
	if err != nil {
		return nil, fmt.Errorf("cannot record: %w", err)
	}
	file, err := os.OpenFile(path, os.O_CREATE|os.O_RDWR|os.O_APPEND, 0o600)
	if err != nil {
		return nil, fmt.Errorf("cannot record: %w", err)
	}
	queue := make(chan request, queueLength)
	r := &Recorder{file: file, namer: newNamer(salt), log: log, queue: queue}
	if err := r.resume(); err != nil {
		file.Close()
		return nil, fmt.Errorf("cannot record to %s: %w", path, err)
	}
	r.written.Go(func() {
		for req := range queue {
			if err := r.write(req); err != nil {
				r.mu.Lock()
				r.lose(err)
				r.mu.Unlock()
			}
		}
	})
	return r, nil
}

func loadSalt(path string) ([]byte, error) {
	salt, err := os.ReadFile(path)
	if len(salt) == saltBytes || err != nil && !errors.Is(err, fs.ErrNotExist) {
		return salt, err
	}
	salt = make([]byte, saltBytes)
	rand.Read(salt)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	return salt, os.WriteFile(path, salt, 0o600)
}

// resume takes up an earlier trace's ids and its clock, and drops a line that a crash cut short.
func (r *Recorder) resume() error {
	info, err := r.file.Stat()
	if err != nil || info.Size() == 0 {
		return err
	}
	from := max(0, info.Size()-tailBytes)
	tail, err := io.ReadAll(io.NewSectionReader(r.file, from, tailBytes))
	if err != nil {
		return err
	}
	if from > 0 {
		_, tail, _ = bytes.Cut(tail, []byte("\n"))
	}
	foreign := errors.New("it holds something other than a recorded trace; name a new file")
	if len(tail) == 0 {
		return foreign
	}
	var latest, torn int64
	for text := range bytes.Lines(tail) {
		var l line
		whole := json.Unmarshal(text, &l) == nil && l.HashIDs != nil
		const opening = `{"timestamp":`
		switch ended := bytes.HasSuffix(text, []byte("\n")); {
		case whole && !ended:
			if _, err := r.file.WriteString("\n"); err != nil {
				return err
			}
		case whole, len(bytes.TrimSpace(text)) == 0:
		case !ended && bytes.HasPrefix([]byte(opening), text[:min(len(text), len(opening))]) && !json.Valid(text):
			torn = int64(len(text))
		default:
			return foreign
		}
		latest = max(latest, l.Timestamp)
		r.namer.remember(l.HashIDs)
	}
	// The file's age stands for the time that the proxy was down.
	r.origin = time.Now().Add(-max(0, time.Since(info.ModTime())) - time.Duration(latest)*time.Millisecond)
	if torn > 0 {
		return os.Truncate(r.file.Name(), info.Size()-torn) // Windows refuses it through a file opened to append
	}
	return nil
}

// Observe queues a request that an engine has served. It never waits.
func (r *Recorder) Observe(served *stats.Request) {
	if len(served.Hashes) == 0 || served.Outcome != stats.OK && served.TTFT == 0 {
		return
	}
	req := request{served.Time, slices.Clone(served.Hashes), served.PromptTokens, served.CompletionTokens}
	if served.NoStore { // its load is recorded, but nothing that derives from its text
		req.Hashes = []cache.PrefixHash{{Key: mathrand.Uint64(), Bytes: cache.PrefixBytes(req.Hashes)}}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	select {
	case r.queue <- req:
	default:
		r.lose(errors.New("the disk is too slow"))
	}
}

// lose needs mu.
func (r *Recorder) lose(why error) {
	r.lost++
	if r.lost == 1 {
		r.log.Warn("a request is missing from the recorded trace", "file", r.file.Name(), "error", why)
	}
}

func (r *Recorder) write(req request) error {
	const bytesPerToken = 4
	if req.PromptTokens <= 0 || req.PromptTokens > maxTokens {
		req.PromptTokens = cache.PrefixBytes(req.Hashes)/bytesPerToken + 1
	}
	if r.origin.IsZero() {
		r.origin = req.Arrived
	}
	text, err := json.Marshal(line{
		Timestamp:   max(0, req.Arrived.Sub(r.origin).Milliseconds()),
		InputLength: req.PromptTokens, OutputLength: max(req.OutputTokens, 1),
		HashIDs: r.namer.name(req.Hashes, req.PromptTokens),
	})
	if err != nil {
		return err
	}
	if n, err := r.file.Write(append(text, '\n')); err != nil {
		// A full disk must not leave half a line for later ones to follow.
		if info, statErr := r.file.Stat(); statErr == nil && n > 0 {
			err = errors.Join(err, r.file.Truncate(info.Size()-int64(n)))
		}
		return err
	}
	return nil
}

// Close writes what is queued.
func (r *Recorder) Close() error {
	r.mu.Lock()
	close(r.queue)
	r.queue = nil
	r.mu.Unlock()
	r.written.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.lost > 0 {
		r.log.Warn("the recorded trace is incomplete", "file", r.file.Name(), "missing_requests", r.lost)
	}
	return r.file.Close()
}
