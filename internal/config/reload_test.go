package config

import (
	"slices"
	"testing"
)

func TestAReloadNamesEachChangedKeyThatItCannotApply(t *testing.T) {
	const shared = "[shared]\nendpoint = \"http://127.0.0.1:1\"\naccess_key = \"a\"\nsecret_key = \"b\"\n"
	before, err := configFrom(t, shared+`bucket = "one"`)
	if err != nil {
		t.Fatal(err)
	}
	after, err := configFrom(t, `listen = "127.0.0.1:9"
max_body = "1MiB"
keep_alive = "1s"
cors_origins = ["HTTP://App.test/"]
cache.max_age = "1d"
cache.max_daily_writes = "1GiB"
stabilise.sort_tools = true
`+shared+`bucket = "two"`)
	got, want := NeedRestart(before, after), []string{"listen", "cache.max_age", "shared.bucket"}
	if err != nil || !slices.Equal(got, want) || !slices.Equal(after.CORSOrigins, []string{"http://app.test"}) {
		t.Errorf("got %v, the origins %v and %v", got, after.CORSOrigins, err)
	}
}
