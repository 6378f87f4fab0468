package cache

import (
	"slices"
	"testing"
)

func TestAChainsKeyGivesItsTokensInItsOwnNamespaceAlone(t *testing.T) {
	s := open(t, Options{Dir: memoryDir(t)})
	p := newPrompt(1, 10, 10).save(t, s)
	other := p.of("another tenant").save(t, s)
	if got := s.TokensOf(p.Namespace, p.Key()); !slices.Equal(got, p.Tokens) {
		t.Errorf("got %v", got)
	}
	if got := slices.Concat(s.TokensOf(other.Namespace, p.Key()), s.TokensOf(p.Namespace, p.cut(9).Key())); len(got) > 0 {
		t.Errorf("keys that are not stored there gave %v", got)
	}
}
