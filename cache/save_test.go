package cache

import (
	"testing"

	"rekindle/cache/internal/boltfile"
)

func TestASaveHoldsAtMostTwoBatches(t *testing.T) {
	const blockBytes = boltfile.MaxCommitBytes / 4
	s := open(t, Options{Dir: memoryDir(t), MaxSize: 1 << 30})
	p := newPrompt(1, 4*16, blockBytes/4)
	must(t, s.Save(ctx, p.Chain, func(i int) ([]byte, error) {
		if held := int64(i+1)*blockBytes - s.Counters().BytesWritten; held > 2*boltfile.MaxCommitBytes {
			t.Errorf("with block %d, the save holds %d bytes", i, held)
		}
		return p.block(i)
	}))
	p.expect(t, s, 4*16)
}
