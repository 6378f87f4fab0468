package cache

import (
	"context"
	"io"
	"time"
)

// KV is what an engine's adapter may do with a Store. Purging, pinning, limits and closing are for the proxy and the commands.
type KV interface {
	// Finding.
	Match(Chain) Match
	MatchSnapshot(Chain) Match
	Snapshots(Chain) []int
	Namespaces(fingerprint string) []Namespace
	Recent(ns Namespace, n int) []Chain
	TokensOf(ns Namespace, key uint64) []int32
	Pins() []Pin

	// Loading.
	Load(ctx context.Context, m Match, use func(index int, payload []byte) error) (int, error)
	LoadInto(ctx context.Context, m Match, place func(index int) ([][]byte, error)) (int, error)
	LoadPieces(ctx context.Context, m Match, place func(size int64) ([][]byte, error), verified func(size int64) error) error
	LoadSnapshot(ctx context.Context, m Match, w io.Writer) error
	ReadAhead(ctx context.Context, m Match) (stop func())

	// Saving.
	Save(ctx context.Context, c Chain, payload func(index int) ([]byte, error), options ...SaveOption) error
	SaveSnapshot(ctx context.Context, c Chain, size int64, r io.Reader, options ...SaveOption) error
	RemoveSnapshots(ctx context.Context, c Chain, positions ...int) error
	Enqueue(bytes int64, save func(context.Context) error) bool
	ReserveSave() (done func())

	// What must be known after a restart.
	Dir() string
	History() *History
	NotePrompt(requestID string, prompt Chain, whole bool)
	Purged(requestID string) bool

	// Which model KV belongs to.
	NoteModel(backend, run string, m Model) Model
	Model(fingerprint string) (Model, bool)
	ModelsOf(backend string) []Model
	EarlierModels(now Model) []Model

	// Figures.
	Counters() Counters
	CountDrop()
	CountMismatch()
	CountHandover(bytes int64)
	Failed(what string, err error)
	ObservePrefill(fingerprint string, tokens int, took time.Duration)
}
