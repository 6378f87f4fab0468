package supervise

import (
	"bytes"
	"context"
	"encoding/json"
	"time"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"rekindle/backend"
	"rekindle/cache"
)

func (b *Backend) listModels(ctx context.Context) []gjson.Result {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	list, _ := b.env.Client.Get(ctx, "/v1/models") // a server without the list serves any model
	return gjson.GetBytes(list, "data").Array()
}

// knownModels is what an engine served when it was last up. It outlives the
// proxy, so that the models of an engine that is down are not taken for nobody's.
type knownModels struct {
	Command     uint64 // a hash; another command may serve other models
	Fingerprint string
	IDs         []string
	Facts       map[string]json.RawMessage `json:",omitempty"` // by id
}

// LastingFacts are the members of an entry of /v1/models that stay true while its engine is stopped, such as the context size.
func LastingFacts(entry gjson.Result) []byte {
	return []byte(entry.Get("{meta,architecture,capabilities,max_model_len,context_length,max_context_length,context_window}").Raw)
}

func (b *Backend) modelNotes() cache.Notes { return b.env.Store.History().Notes("models") }

func (b *Backend) rememberModels(models []gjson.Result, identity backend.Identity) {
	known := knownModels{Command: b.commandSum(), Fingerprint: identity.Fingerprint, Facts: map[string]json.RawMessage{}}
	for _, entry := range models {
		known.IDs = append(known.IDs, entry.Get("id").Str)
		if facts := LastingFacts(entry); json.Valid(facts) {
			known.Facts[entry.Get("id").Str] = facts
		}
	}
	note, _ := json.Marshal(known) // plain data
	if !bytes.Equal(note, b.modelNotes().Note(b.Name())) {
		b.modelNotes().SetNote(b.Name(), note)
	}
}

func (b *Backend) recallModels() {
	var known knownModels
	_ = json.Unmarshal(b.modelNotes().Note(b.Name()), &known) // with no note, nothing is known
	if known.Command != b.commandSum() {
		return
	}
	b.status.Recalled, b.status.Identity.Fingerprint = true, known.Fingerprint
	for _, id := range known.IDs {
		entry, _ := sjson.SetBytes(known.Facts[id], "id", id) // the paths are valid
		entry, _ = sjson.SetBytes(entry, "object", "model")
		b.status.Models = append(b.status.Models, gjson.ParseBytes(entry))
	}
}
