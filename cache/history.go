package cache

import "rekindle/cache/internal/history"

type (
	// History holds the latest prefix records and small notes. They live in memory and are written behind.
	History = history.History
	// Notes are the small values of one owner, for one tenant or for none.
	Notes = history.Notes
	// TenantNotes are an owner's notes that come from requests.
	TenantNotes = history.TenantNotes
	// PrefixRecord says where and when one request's prompt was served.
	PrefixRecord = history.Record
)

// The kinds of a tenant's note, by the purges that remove it.
const (
	FigureNotes  = history.Figures
	RequestNotes = history.Requests
	HintNotes    = history.Hints
)

// NewHistory returns a history with no file, as large as a store's can be, for simulations.
func NewHistory() *History { return history.New(history.MaxSize, 0) }
