package run

import "time"

// A run and its host talk over one connection, which begins as an HTTP request to joinPath and then carries lines of JSON:
//
//	run:  hello
//	host: a report, and another whenever the engine's state changes
//	run:  Save
//	host: a report with Saved
//	run:  Bye
//	host: closes the connection; if it has no other run, only when it has closed the store
//
// A connection that ends without Bye means that the run was killed. The host then saves the engine's KV, and kills it.

const (
	joinPath = "/rekindle/runs/1" // the number is the protocol's
	// quietPath answers once the engines of killed runs have gone.
	quietPath = joinPath + "/quiet"
	// guestPaths is followed by a run's secret, and then by the path of a client's request.
	guestPaths = "/rekindle/run/"
	// peerHeader has the address of that request's client.
	peerHeader = "X-Rekindle-Peer"
	protocol   = "rekindle-run"

	// savePatience bounds the save of an engine that is to stop. Copying a slot takes about a second for each GB.
	savePatience = 20 * time.Second
	// orphanLimit is the longest that an engine outlives its run, even with no host to end it.
	orphanLimit = savePatience + 5*time.Second
)

type hello struct {
	Name, Kind, URL, APIKey, SlotDir string
	PID                              int
	Started                          int64
}

type order struct{ Save, Bye bool }

type report struct {
	Path      string // what goes before the path of each client's request
	Up        bool
	NotSaving string
	Saved     bool
}
