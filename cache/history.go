package cache

import "rekindle/cache/internal/history"

type (
	// History holds the latest prefix records and small notes. They live in memory and are written behind.
	History = history.History
	// PrefixRecord says where and when one request's prompt was served.
	PrefixRecord = history.Record
)

// NewHistory returns a history with no file, as large as a store's can be, for simulations.
func NewHistory() *History { return history.New(history.MaxSize, 0) }
