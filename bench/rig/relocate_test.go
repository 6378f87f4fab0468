package rig

import (
	"net/http/httptest"
	"net/url"
	"path/filepath"
	"strings"
	"testing"

	"rekindle/backend"
)

func TestEngineMovesOffTheUsersPortAndSlots(t *testing.T) {
	for given, want := range map[string]string{
		"engine|-c|8192|--port|8192|--slot-save-path|/slots": "engine|-c|8192|--port|PORT|--slot-save-path|SLOTS",
		"engine|--port=8192|--slot-save-path=./slots/":       "engine|--port=PORT|--slot-save-path=SLOTS",
		"rekindle|wrapped|/slots|--port|8192":                "/bin/rekindle|wrapped|SLOTS|--port|PORT",
		`sh|-c|e --port 8192 --slot-save-path "/a b"; true`:  `sh|-c|e --port 'PORT' --slot-save-path 'SLOTS'; true`,
	} {
		users := backend.Config{URL: "http://localhost:8192/v1", SlotDir: "/slots", Command: strings.Split(given, "|")}
		slots := filepath.Join(t.TempDir(), "$1")
		moved, err := relocate(users, "/bin/rekindle", slots)
		if err != nil {
			t.Fatal(err)
		}
		u, _ := url.Parse(moved.URL)
		want = strings.NewReplacer("PORT", u.Port(), "SLOTS", slots).Replace(want)
		if got := strings.Join(moved.Command, "|"); got != want || u.Port() == "8192" || moved.SlotDir != slots {
			t.Errorf("got %+v, want %s", moved, want)
		}
		if strings.Join(users.Command, "|") != given {
			t.Errorf("the caller's command became %v", users.Command)
		}
	}
}

func TestRunningEngineThatCannotBeAvoidedIsRefused(t *testing.T) {
	running := httptest.NewServer(nil)
	defer running.Close()
	_, err := New(Options{Backends: []backend.Config{{URL: running.URL, Command: []string{"./start-engine"}}}})
	if err == nil || !strings.Contains(err.Error(), "already listens on "+running.URL) {
		t.Fatal(err)
	}
}
