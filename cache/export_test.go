package cache

import (
	"bytes"
	"errors"
	"io"
	"os"
	"slices"
	"strings"
	"testing"

	"rekindle/cache/internal/archive"
)

func exported(t testing.TB, s *Store, what Selection) []byte {
	t.Helper()
	e, err := s.Export(ctx, what)
	must(t, err)
	defer e.Close()
	var file bytes.Buffer
	if must(t, e.Write(ctx, &file)); int64(file.Len()) != e.Bytes {
		t.Fatalf("wrote %d bytes, and announced %d", file.Len(), e.Bytes)
	}
	return file.Bytes()
}

func importInto(t testing.TB, s *Store, file []byte, opts ImportOptions) Imported {
	t.Helper()
	result, err := s.Import(ctx, bytes.NewReader(file), opts)
	must(t, err)
	return result
}

func wantRefused(t testing.TB, err error, why string) {
	t.Helper()
	if !errors.Is(err, ErrRefused) || !strings.Contains(err.Error(), why) || strings.Contains(err.Error(), "\n") {
		t.Errorf("got %v, want a refusal in one line with %q", err, why)
	}
}

func (p prompt) pinned(t testing.TB, s *Store, name string) prompt {
	t.Helper()
	must(t, s.Pin(ctx, name, p.Chain))
	return p
}

// savedFor saves the prompt as the request with this id would.
func (p prompt) savedFor(t testing.TB, s *Store, id string) prompt {
	t.Helper()
	s.NotePrompt(id, p.Chain, true)
	must(t, s.Save(ForRequest(ctx, id), p.Chain, p.block))
	return p
}

// wantCopy fails unless a store has p's first tokens under this namespace, with the bytes that p has in its own.
func (p prompt) wantCopy(t testing.TB, s *Store, ns Namespace, tokens int) {
	t.Helper()
	m, got := s.Match(Chain{Namespace: ns, BlockTokens: p.BlockTokens, Tokens: p.Tokens}), []byte{}
	_, err := s.Load(ctx, m, func(i int, payload []byte) error {
		got = append(got, payload[:m.Blocks[i].Used*p.tokenBytes]...)
		return nil
	})
	if must(t, err); !bytes.Equal(got, p.kv(0, tokens)) {
		t.Errorf("got the KV of %d tokens, want the sender's of %d", m.Tokens, tokens)
	}
}

func wantNoTrace(t *testing.T, file []byte, p prompt, from int) {
	t.Helper()
	for i := from; i < len(p.Tokens); i++ {
		if bytes.Contains(file, p.kv(i, i+1)) || bytes.Contains(file, appendTokens(nil, p.Tokens[i:i+1])) {
			t.Fatalf("the file has token %d of another prompt, or its KV", i)
		}
	}
}

func TestAPinTravelsWithItsSnapshotsAndNothingElse(t *testing.T) {
	here, there := open(t, Options{}), open(t, Options{})
	team := newPrompt(0x7001, 22, 100).save(t, here)
	system, turn := team.cut(10).snapshot(t, here), team.cut(21)
	turn.Namespace = turn.Namespace.ForTurns()
	turn.snapshot(t, here)
	team.pinned(t, here, "team")
	private := team.cut(22, newPrompt(0x7002, 9, 0).Tokens...).save(t, here).snapshot(t, here)
	fork := team.cut(5, newPrompt(0x7003, 9, 0).Tokens...).save(t, here)

	file := exported(t, here, Selection{Pin: "team"})
	wantNoTrace(t, file, private, 22)
	wantNoTrace(t, file, fork, 5)
	got := importInto(t, there, file, ImportOptions{})
	if got.Tokens != 22 || got.Snapshots != 2 || got.Fit != NoEngine || !slices.Equal(got.Pins, []string{"team"}) {
		t.Errorf("got %+v", got)
	}
	there = reopen(t, there)
	private.expect(t, there, 22)
	system.expectSnapshot(t, there, 10)
	turn.expectSnapshot(t, there, 21)
	sent, _ := here.ListPins(ctx)
	if pins, _ := there.ListPins(ctx); len(pins) != 1 || pins[0].State != PinReady || pins[0].Bytes != sent[0].Bytes || pins[0].Tokens != 22 {
		t.Errorf("the receiver has the pins %+v, and the sender %+v", pins, sent)
	}
	if recent := there.Recent(team.Namespace, 9); len(recent) != 2 || !slices.Equal(recent[1].Tokens, team.Tokens) {
		t.Errorf("the latest chains are %v", recent)
	}
	if again := importInto(t, there, file, ImportOptions{}); again.NewBytes != 0 || there.Counters().BytesWritten != 0 {
		t.Errorf("a second import wrote %d bytes", again.NewBytes)
	}
}

func TestTheRestOfASharedBlockStaysBehind(t *testing.T) {
	here, there := open(t, Options{}), open(t, Options{})
	private := newPrompt(0x7001, 16, 100).save(t, here)
	team := private.cut(14)
	team.cut(6).snapshot(t, here)
	team.cut(13).snapshot(t, here)
	team.pinned(t, here, "team")

	file := exported(t, here, Selection{Pin: "team"})
	wantNoTrace(t, file, private, 14)
	importInto(t, there, file, ImportOptions{})
	team.expect(t, there, 12)
	team.expectSnapshot(t, there, 6)
	e, err := here.Export(ctx, Selection{Pin: "team"})
	must(t, err)
	if e.Close(); e.LeftOut != 13-6 {
		t.Errorf("%d tokens are said to be left out, want those after the last snapshot that went", e.LeftOut)
	}

	// Warming gives the prompt a last block of its own, which may go on with its own reply.
	for _, saved := range []prompt{team, team.cut(14, 77)} {
		done := here.CollectChains("warm")
		here.NotePrompt("warm", team.Chain, true)
		must(t, here.Save(ForRequest(ctx, "warm"), saved.Chain, saved.block))
		must(t, here.Pin(ctx, "team", done()...))
		here = reopen(t, here)
		file, there = exported(t, here, Selection{Pin: "team"}), open(t, Options{})
		wantNoTrace(t, file, private, 14)
		importInto(t, there, file, ImportOptions{})
		team.expect(t, there, 14)
		team.expectSnapshot(t, there, 13)
		must(t, here.Purge(ctx, nil))
		team.cut(13).snapshot(t, here)
	}
}

func TestAConversationTravelsWithAllItsBranches(t *testing.T) {
	here, there := open(t, Options{}), open(t, Options{})
	first := newPrompt(0x7001, 14, 100)
	other := first.cut(9, newPrompt(0x7002, 9, 0).Tokens...).savedFor(t, here, "other")
	system := first.cut(9).snapshot(t, here) // which the other one saved
	second, edit := first.cut(14, 1, 2, 3, 4, 5), first.cut(14, 6, 7, 8)
	for i, turn := range []prompt{first, second, edit} {
		id := string(rune('a' + i))
		here.NoteRequest(Request{ID: id, Turns: [][]uint64{{1}, {1, 2}, {1, 2, 3}}[i]})
		turn.savedFor(t, here, id)
	}
	file := exported(t, here, Selection{Conversation: "b"})
	wantNoTrace(t, file, other, 9)
	if got := importInto(t, there, file, ImportOptions{Pin: "kept"}); got.Snapshots != 1 {
		t.Errorf("got %+v", got)
	}
	second.expect(t, there, 19)
	edit.expect(t, there, 17)
	system.expectSnapshot(t, there, 9)
	if pins := there.Pins(); len(pins) != 1 || len(pins[0].Chains) != 2 {
		t.Errorf("the pins are %+v, want one with both branches", pins)
	}
	_, err := here.Export(ctx, Selection{Conversation: "unknown"})
	wantRefused(t, err, "knows no request")
}

func TestAModelTravelsForOneTenantAndBelongsToTheOneThatIsNamed(t *testing.T) {
	const sender = "the-sending-tenant"
	here, there := open(t, Options{}), open(t, Options{})
	a, b := newPrompt(0x7001, 10, 100).of(sender).save(t, here).pinned(t, here, "a"), newPrompt(0x7002, 7, 100).of(sender)
	b.Namespace.Salt = "salt\x00variant"
	b.save(t, here)
	theirs, otherModel := newPrompt(0x7003, 8, 100).of("third").save(t, here).pinned(t, here, "theirs"), newPrompt(0x7004, 8, 100).of(sender)
	otherModel.Namespace.Fingerprint, otherModel.Namespace.Label = "other", "other"
	otherModel.save(t, here)

	_, err := here.Export(ctx, Selection{Model: "a model"})
	wantRefused(t, err, "--tenant")
	file := exported(t, here, Selection{Model: "a model", Tenant: sender})
	wantNoTrace(t, file, theirs, 0)
	wantNoTrace(t, file, otherModel, 0)
	if bytes.Contains(file, []byte(sender)) || bytes.Contains(file, []byte("theirs")) {
		t.Error("the file names a tenant, or another's pin")
	}
	importInto(t, there, file, ImportOptions{Tenant: "mine"})
	for _, p := range []prompt{a, b} {
		p.wantCopy(t, there, p.of("mine").Namespace, len(p.Tokens))
		p.expect(t, there, 0)
	}
	if usage := there.Usage(); len(usage) != 1 || usage["mine"].Bytes == 0 {
		t.Errorf("the usage is %v", usage)
	}
	_, err = there.Import(ctx, bytes.NewReader(file), ImportOptions{Tenant: "yours"})
	wantRefused(t, err, "another tenant has a pin")
}

// during calls do once, after the first write.
type during struct {
	io.Writer
	do func()
}

func (d *during) Write(b []byte) (int, error) {
	if do := d.do; do != nil {
		d.do = nil
		do()
	}
	return d.Writer.Write(b)
}

func TestAnExportIsNotEvictedOrOutgrownButAPurgeEndsIt(t *testing.T) {
	here, there := open(t, Options{MaxSize: 8 << 20, Dir: memoryDir(t)}), open(t, Options{})
	p := newPrompt(1, 18, 50_000).save(t, here)
	churn := func() {
		p.cut(18, 1, 2, 3).save(t, here)
		for seed := range 12 {
			newPrompt(10+seed, 20, 50_000).save(t, here)
		}
	}
	e, err := here.Export(ctx, Selection{Model: "a model"})
	must(t, err)
	var file bytes.Buffer
	must(t, e.Write(ctx, &during{&file, churn}))
	importInto(t, there, file.Bytes(), ImportOptions{})
	p.expect(t, there, 18)

	file.Reset()
	if e.Write(ctx, &during{&file, func() { must(t, here.Purge(ctx, new(""))) }}) == nil {
		t.Error("purged KV was exported")
	}
	p.save(t, here)
	e.Close()
	_, err = open(t, Options{}).Import(ctx, &file, ImportOptions{})
	wantRefused(t, err, "cut off")
	churn()
	churn()
	must(t, here.Purge(ctx, new("")))
	if usage := here.Usage(); len(usage) != 0 {
		t.Errorf("after a purge the usage is %v, so a hold is left", usage)
	}
}

func goldenExport(t *testing.T) (rows, state prompt, file []byte) {
	s := open(t, Options{})
	model := s.NoteModel("engine", "run", Model{Engine: "kind", Label: "a model", Known: true, Traits: map[string]string{"weights": "#1"}, Fingerprints: []string{"own"}})
	rows = newPrompt(1, 10, 8)
	rows.Namespace.Fingerprint, rows.Namespace.Salt = model.Fingerprint(), "salt"
	state = rows.save(t, s).cut(6).snapshot(t, s)
	rows.pinned(t, s, "team")
	return rows, state, exported(t, s, Selection{Pin: "team"})
}

// After raising archive.Version, write the new file with `go test ./cache -run ExportFormat -write-fixture`.
func TestEveryExportFormatStaysAsItIs(t *testing.T) {
	path := func(version int) string { return "testdata/export-v" + string(rune('0'+version)) + ".kv" }
	rows, state, now := goldenExport(t)
	if _, err := os.Stat(path(archive.Version)); err != nil && *writeFixture {
		must(t, os.WriteFile(path(archive.Version), now, 0o600))
	}
	for version := 1; version <= archive.Version; version++ {
		golden, err := os.ReadFile(path(version))
		if must(t, err); version == archive.Version && !bytes.Equal(now, golden) {
			t.Errorf("the format has changed, and its version has not:\n%q\n%q", now, golden)
		}
		s := open(t, Options{})
		importInto(t, s, golden, ImportOptions{})
		rows.expect(t, s, 10)
		state.expectSnapshot(t, s, 6)
	}
}
