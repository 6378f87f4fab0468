package s3_test

import (
	"context"
	"errors"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"rekindle/cache/s3"
	"rekindle/cache/s3/s3test"
)

func open(t *testing.T, c s3.Config) *s3.Bucket {
	t.Helper()
	b, err := s3.New(c)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(b.Close)
	return b
}

func list(b *s3.Bucket, after string) (names []string, err error) {
	err = b.List(context.Background(), "v/", after, func(name string, _ int64) { names = append(names, name) })
	return names, err
}

func TestBucketKeepsItsContractOnSeaweedFS(t *testing.T) {
	server, err := s3test.Start()
	if err != nil {
		t.Fatal(err)
	}
	defer server.Stop()
	ctx, config := t.Context(), server.Config
	config.Prefix = "/team/cache/"
	b := open(t, config)
	for _, name := range []string{"v/a", "v/c", "v/e", "w/a"} {
		if err := b.Put(ctx, name, 10, strings.NewReader("0123456789")); err != nil {
			t.Fatal(err)
		}
	}
	part := make([]byte, 3)
	if err := b.Get(ctx, "v/a", 4, part); err != nil || string(part) != "456" {
		t.Errorf("read %q: %v", part, err)
	}
	if err := errors.Join(b.Delete(ctx, "v/e"), b.Delete(ctx, "v/e")); err != nil {
		t.Error(err)
	}
	for name, offset := range map[string]int64{"v/e": 0, "v/a": 8, "v/c": 20} {
		if err := b.Get(ctx, name, offset, part); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%s at %d: %v", name, offset, err)
		}
	}
	if names, err := list(b, "v/b"); err != nil || !slices.Equal(names, []string{"v/c"}) {
		t.Errorf("listed %v: %v", names, err)
	}

	t.Setenv("AWS_ACCESS_KEY_ID", config.AccessKey)
	t.Setenv("AWS_SECRET_ACCESS_KEY", config.SecretKey)
	t.Setenv("AWS_SESSION_TOKEN", "")
	fromEnvironment, wrongKey, wrongBucket := config, config, config
	fromEnvironment.AccessKey, fromEnvironment.SecretKey, wrongKey.SecretKey, wrongBucket.Bucket = "", "", "wrong", "absent"
	if names, err := list(open(t, fromEnvironment), ""); err != nil || len(names) != 2 {
		t.Errorf("with keys from the environment, listed %v: %v", names, err)
	}
	for advice, c := range map[string]s3.Config{"secret_key": wrongKey, "create it": wrongBucket} {
		if _, err := list(open(t, c), ""); err == nil || !strings.Contains(err.Error(), advice) {
			t.Errorf("want advice about %q, got %v", advice, err)
		}
	}
}

func TestEveryCallToASilentServerEndsWithItsContext(t *testing.T) {
	release := make(chan struct{})
	silent := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { <-release }))
	defer silent.Close()
	defer close(release)
	b := open(t, s3.Config{Endpoint: silent.URL, Bucket: "rekindle", Region: "us-east-1", AccessKey: "a", SecretKey: "b"})
	for name, call := range map[string]func(context.Context) error{
		"put":    func(ctx context.Context) error { return b.Put(ctx, "a", 1, strings.NewReader("x")) },
		"get":    func(ctx context.Context) error { return b.Get(ctx, "a", 0, make([]byte, 1)) },
		"list":   func(ctx context.Context) error { return b.List(ctx, "", "", func(string, int64) {}) },
		"delete": func(ctx context.Context) error { return b.Delete(ctx, "a") },
	} {
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		if err := call(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("%s: %v", name, err)
		}
		cancel()
	}
}

func TestBadConfigNamesItsKey(t *testing.T) {
	const endpoint = "http://127.0.0.1:8333"
	for c, key := range map[s3.Config]string{
		{Endpoint: "127.0.0.1:8333", Bucket: "kvs"}:          "endpoint",
		{Endpoint: endpoint + "/kvs", Bucket: "kvs"}:         "endpoint",
		{Endpoint: endpoint}:                                 "bucket",
		{Endpoint: endpoint, Bucket: "kvs", AccessKey: "me"}: "secret_key",
	} {
		if _, err := s3.New(c); err == nil || !strings.Contains(err.Error(), key) {
			t.Errorf("%+v: %v", c, err)
		}
	}
}
