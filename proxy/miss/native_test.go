package miss

import (
	"fmt"
	"strings"
	"testing"

	"rekindle/proxy/wire"
)

func TestAKeystrokeIsNoMissUnlessItsContextWasLost(t *testing.T) {
	w := newWorld(t, wire.Infill)
	keystroke := func(typed string) []byte {
		return fmt.Appendf(nil, `{"input_extra":[{"text":%q}],"input_prefix":"int ","prompt":%q,"input_suffix":%q}`,
			strings.Repeat("file ", 1600), typed, strings.Repeat("rest ", 800))
	}
	expect(t, w.counted(keystroke("m"), 3000, 0), "new_prompt", 3000)
	expect(t, w.counted(keystroke("ma"), 3000, 2000), "none", 0)
	expect(t, w.counted(keystroke("mai"), 3000, 0), "evicted", 2000)
}
