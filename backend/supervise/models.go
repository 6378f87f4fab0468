package supervise

import (
	"bytes"
	"context"
	"encoding/json"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/backend"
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
}

func (b *Backend) modelsKey() string { return "models/" + b.Name() }

func (b *Backend) rememberModels(models []gjson.Result, identity backend.Identity) {
	known := knownModels{Command: b.commandSum(), Fingerprint: identity.Fingerprint}
	for _, entry := range models {
		known.IDs = append(known.IDs, entry.Get("id").Str)
	}
	note, _ := json.Marshal(known) // plain data
	if history := b.env.Store.History(); !bytes.Equal(note, history.Note(b.modelsKey())) {
		history.SetNote(b.modelsKey(), note)
	}
}

func (b *Backend) recallModels() {
	var known knownModels
	_ = json.Unmarshal(b.env.Store.History().Note(b.modelsKey()), &known) // with no note, nothing is known
	if known.Command != b.commandSum() {
		return
	}
	b.status.Recalled, b.status.Identity.Fingerprint = true, known.Fingerprint
	for _, id := range known.IDs {
		entry, _ := json.Marshal(map[string]string{"id": id, "object": "model"}) // plain data
		b.status.Models = append(b.status.Models, gjson.ParseBytes(entry))
	}
}
