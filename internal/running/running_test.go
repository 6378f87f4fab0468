package running

import (
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"
)

var quiet = slog.New(slog.DiscardHandler)

func urls(t *testing.T, dir string) (found []string) {
	t.Helper()
	proxies, err := List(dir)
	if err != nil {
		t.Fatal(err)
	}
	for _, p := range proxies {
		found = append(found, p.URL)
	}
	return found
}

func TestProxiesAreListedUntilTheyStopOrDie(t *testing.T) {
	dir := t.TempDir()
	expect := func(want ...string) {
		t.Helper()
		if got := urls(t, dir); !slices.Equal(got, want) {
			t.Fatalf("found %q, want %q", got, want)
		}
	}
	expect()
	first, second := Announce(dir, Proxy{URL: "first"}, quiet), Announce(dir, Proxy{URL: "second"}, quiet)
	expect("first", "second")
	if err := second.Update(func(p *Proxy) { p.URL = "changed" }); err != nil {
		t.Fatal(err)
	}
	first.Close()
	expect("changed")

	second.stop()
	second.lock.Close() // all that the system does for a killed process
	expect()
	if left, _ := os.ReadDir(filepath.Join(dir, folderName)); len(left) > 0 {
		t.Errorf("%v was left", left)
	}
}

func TestAnAnnouncementAppearsOnceItsDirectoryIsThere(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "cache")
	defer Announce(dir, Proxy{URL: "late"}, quiet).Close()
	if err := os.Mkdir(dir, 0o700); err != nil {
		t.Fatal(err)
	}
	for deadline := time.Now().Add(time.Minute); len(urls(t, dir)) == 0; time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("it was never announced")
		}
	}
}

func TestAListenerOnAllAddressesIsReachedOverLoopback(t *testing.T) {
	for ip, want := range map[string]string{"::": "http://127.0.0.1:9", "0.0.0.0": "http://127.0.0.1:9", "::1": "http://[::1]:9", "192.0.2.1": "http://192.0.2.1:9"} {
		if got := URL(&net.TCPAddr{IP: net.ParseIP(ip), Port: 9}, false); got != want {
			t.Errorf("%s gave %s", ip, got)
		}
	}
}
