// Package s3test runs a real S3 server, SeaweedFS, for tests.
//
// Invariant: the server listens on loopback only, sends no telemetry, and ends with the process that started it.
package s3test

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"rekindle/cache/s3"
)

const identities = `{"identities": [{"name": "test", "actions": ["Admin", "Read", "Write", "List"],
	"credentials": [{"accessKey": "test-key", "secretKey": "test-secret"}]}]}`

// Server is a running SeaweedFS with one empty bucket.
type Server struct {
	Config s3.Config

	dir      string
	sockets  []string // SeaweedFS puts these in /tmp, whatever its flags
	cmd      *exec.Cmd
	lifeline io.Closer
}

// Start returns once the bucket takes writes.
func Start() (*Server, error) {
	caches := cmp.Or(os.Getenv("XDG_CACHE_HOME"), filepath.Join(os.Getenv("HOME"), ".cache"))
	weed := filepath.Join(cmp.Or(os.Getenv("REKINDLE_TOOLS"), filepath.Join(caches, "rekindle-tools")), "seaweedfs/bin/weed")
	if _, err := os.Stat(weed); err != nil {
		return nil, fmt.Errorf("%w; run `make test-tools`", err)
	}
	dir, err := os.MkdirTemp("", "seaweed")
	if err != nil {
		return nil, err
	}
	s := &Server{dir: dir}
	if err = s.launch(weed); err == nil {
		err = s.makeBucket()
	}
	if err != nil {
		log, _ := os.ReadFile(filepath.Join(dir, "log"))
		s.Stop()
		return nil, fmt.Errorf("start SeaweedFS: %w\n%s", err, log[max(0, len(log)-4000):])
	}
	return s, nil
}

func (s *Server) launch(weed string) (err error) {
	if err := os.WriteFile(filepath.Join(s.dir, "s3.json"), []byte(identities), 0o600); err != nil {
		return err
	}
	// The shell kills the server when its input closes, which a crashed test's does too.
	args := []string{
		"-c", `"$@" >log 2>&1 & read -r _; kill -9 $!; wait`, "sh", weed, "server", "-dir=" + s.dir,
		"-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none",
		"-master.volumeSizeLimitMB=1024", "-volume.max=16", "-volume.minFreeSpace=100MiB",
		"-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock",
	}
	var held []net.Listener
	for _, flag := range strings.Fields("master.port master.port.grpc volume.port volume.port.grpc filer.port filer.port.grpc s3.port.grpc s3.port") {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return err
		}
		port := l.Addr().(*net.TCPAddr).Port
		held, args = append(held, l), append(args, fmt.Sprintf("-%s=%d", flag, port))
		if part, ok := strings.CutSuffix(flag, ".port.grpc"); ok {
			s.sockets = append(s.sockets, fmt.Sprintf("/tmp/seaweedfs-%s-grpc-%d.sock", part, port))
		}
	}
	for _, l := range held {
		l.Close()
	}
	s.Config = s3.Config{
		Endpoint: "http://" + held[len(held)-1].Addr().String(), Bucket: "rekindle", Region: "us-east-1",
		AccessKey: "test-key", SecretKey: "test-secret",
	}
	s.cmd = exec.Command("sh", args...)
	s.cmd.Dir = s.dir
	if s.lifeline, err = s.cmd.StdinPipe(); err != nil {
		return err
	}
	return s.cmd.Start()
}

func (s *Server) makeBucket() error {
	bucket, err := s3.New(s.Config)
	if err != nil {
		return err
	}
	defer bucket.Close()
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	put := func() error { return bucket.Put(ctx, "ready", 1, strings.NewReader("x")) }
	// The first write succeeds at once, but the second waits out the master's first 15 seconds.
	for _, step := range []func() error{func() error { return bucket.Create(ctx) }, put, put} {
		for err := step(); err != nil; err = step() {
			if ctx.Err() != nil {
				return err
			}
			time.Sleep(100 * time.Millisecond)
		}
	}
	return bucket.Delete(ctx, "ready")
}

// Stop kills the server and deletes its data. Further calls do nothing.
func (s *Server) Stop() {
	if s.lifeline != nil {
		s.lifeline.Close()
		_ = s.cmd.Wait() // it was killed
	}
	os.RemoveAll(s.dir)
	for _, socket := range s.sockets {
		os.Remove(socket)
	}
}
