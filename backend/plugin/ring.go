package plugin

import (
	"encoding/binary"
	"errors"
	"net"
	"os"
	"time"

	"rekindle/cache"
)

// A socket copies a load twice, and that takes a third of its time. So a plugin on the same machine may get it
// through a ring of shared memory instead, into which the store reads and where it verifies. The socket then
// carries only two counts of bytes: how many are verified, and how many the plugin has taken.

const (
	// ringBytes leaves the plugin as much to take as the store may be reading. With less room than
	// the store's share and two steps, each side could wait for the other.
	ringBytes = 2 * cache.MaxBytesInFlight
	// ringStep is the least progress that either side reports, so that unread counts never fill the socket.
	ringStep = 1 << 20
	// minRingLoad is the smallest load that earns back the exchange which offers the ring.
	minRingLoad = 4 << 20
)

var (
	errRingUnanswered = errors.New("the plugin neither accepted nor declined the ring")
	errRingOverrun    = errors.New("the plugin has taken bytes that were not yet verified")
)

// ring is memory that the proxy has mapped, and that a plugin reads through the file.
type ring struct {
	file   *os.File
	memory []byte
	unmap  func()
}

// takeRing returns the spare ring or a new one, and nil if the system gives none.
func (s *server) takeRing() *ring {
	if spare := s.spareRing.Swap(nil); spare != nil {
		return spare
	}
	fresh, err := newRing(ringBytes)
	if err != nil {
		s.log.Debug("a load goes through the socket, for want of shared memory", "error", err)
	}
	return fresh
}

// expectLoads makes the spare ring for a plugin on this machine. Its memory can take longer to allocate than a load takes.
func (c *session) expectLoads() {
	if _, isLocal := c.conn.(*net.UnixConn); isLocal {
		c.server.keepRing(c.server.takeRing())
	}
}

// keepRing makes r, which may be nil, the one spare ring.
func (s *server) keepRing(r *ring) {
	if old := s.spareRing.Swap(r); old != nil {
		old.close()
	}
}

func (r *ring) close() {
	r.unmap()
	r.file.Close()
}

// loadThroughRing sends the match's bytes, up to the end frame. If it has not, and there is no error, the socket must.
func (c *session) loadThroughRing(match cache.Match, call message) (sent bool, err error) {
	unix, isLocal := c.conn.(*net.UnixConn)
	// A fetch from the shared tier needs more room to read ahead in, and is far slower than the socket anyway.
	if !call.Ring || !isLocal || match.Bytes() < minRingLoad || match.Local().Tokens != match.Tokens {
		return false, nil
	}
	r := c.server.takeRing()
	if r == nil {
		return false, nil
	}
	defer func() {
		if err != nil {
			r.close() // the plugin may still be reading it, and must not find another load's bytes
		} else {
			c.server.keepRing(r)
		}
	}()
	t := &ringTransfer{stream: c.stream, ring: r.memory, total: match.Bytes()}
	accepted, err := t.offer(unix, r)
	if !accepted {
		return false, err
	}
	err = c.server.store.LoadPieces(c.server.ctx, match, t.place, t.report)
	if err == nil {
		err = t.awaitTaken(t.total)
	}
	if err != nil {
		return false, c.cutShort(err, t.broken)
	}
	return true, nil
}

// ringTransfer is one load's way round the ring. Its counts are of bytes since the load began.
type ringTransfer struct {
	*stream
	ring                                 []byte
	total, placed, verified, told, taken int64
	broken                               error // the connection's failure, if it has had one
}

// offer passes the ring's file. A plugin declines if it has not arrived, as through a relay or into a sandbox.
func (t *ringTransfer) offer(unix *net.UnixConn, r *ring) (accepted bool, err error) {
	_ = unix.SetWriteDeadline(time.Now().Add(stallTimeout)) // the write fails too
	if err := writeFrame(fileWriter{unix, r.file}, message{Op: "ring", Bytes: t.total, Size: len(t.ring)}, nil); err != nil {
		return false, err
	}
	answer, size, err := readHeader(t)
	if err == nil && (answer.Op != "ring" || size != 0) {
		err = errRingUnanswered
	}
	return err == nil && answer.Ring, err
}

// place waits until the plugin has taken what lay in the next size bytes.
func (t *ringTransfer) place(size int64) ([][]byte, error) {
	length := int64(len(t.ring))
	from := t.placed % length
	t.placed += size
	if err := t.awaitTaken(t.placed - length); err != nil {
		return nil, err
	}
	if over := from + size - length; over > 0 {
		return [][]byte{t.ring[from:], t.ring[:over]}, nil
	}
	return [][]byte{t.ring[from : from+size]}, nil
}

func (t *ringTransfer) report(size int64) error {
	t.verified += size
	if t.verified-t.told >= ringStep || t.verified == t.total {
		t.told = t.verified
		t.broken = binary.Write(t, binary.LittleEndian, t.told)
	}
	return t.broken
}

func (t *ringTransfer) awaitTaken(bytes int64) error {
	for t.taken < bytes && t.broken == nil {
		t.broken = binary.Read(t, binary.LittleEndian, &t.taken)
		if t.broken == nil && t.taken > t.told {
			t.broken = errRingOverrun
		}
	}
	return t.broken
}

// fileWriter sends an open file along with what is written.
type fileWriter struct {
	conn *net.UnixConn
	file *os.File
}
