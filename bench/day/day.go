// Package day records a day's work with real coding agents, and plays it to a server as chat.
// bench/table/README.md has the benchmark's method.
//
// Invariants: every server gets the same requests and the same pauses. A recording holds none of a model's words, only
// marks where they go, so each server finds its own replies in the requests that follow them.
package day

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strconv"
)

// Event is what happens to the engine between two parts of the day. Each costs it what it has in memory.
type Event string

// The day's events.
const (
	Morning  Event = "the first start"
	Restart  Event = "a restart"
	Upgrade  Event = "an upgrade"
	SwapAway Event = "a swap to another model"
	SwapBack Event = "the swap back"
	Unload   Event = "an idle unload"
)

// Part is the work between two events.
type Part struct {
	After Event
	Turns []Turn
}

// Turn is all that one message of a user sets off. The user waits for its end.
type Turn struct {
	Who      string
	Requests []Request
}

// Request is sent once the replies that it has marks for have ended.
type Request struct {
	Reply string          // the mark that stands for its reply
	Chat  json.RawMessage // without its model
}

func mark(n int) string { return fmt.Sprintf("@@%d@@", n) }

var marks = regexp.MustCompile(`@@\d+@@`)

// taskTag begins what an agent or a subagent is asked, so that the script knows where a conversation stands.
func taskTag(n int) string { return "Ticket no. " + strconv.Itoa(n) + ":" }

var taskTags = regexp.MustCompile(`Ticket no\. (\d+):`)
