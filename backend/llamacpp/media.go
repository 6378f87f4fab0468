package llamacpp

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"rekindle/cache"
)

// Only the engine knows how it cuts an image up and which tokens it puts around
// it, and no route tells. So the first slot that holds an image shows what it
// became, and that expansion is stored under the image's SHA-256. The engine compares
// that hash itself before it reuses the image's KV, so a wrong expansion costs only a miss.

const (
	expansionsVariant = "media"
	maxExpansions     = 1024 // in memory
)

// chunk is a run of positions that hold an image or a sound, or a tile of one.
type chunk struct {
	At, Tokens  int
	Description []byte // the engine's own: the file's SHA-256, and how it was cut up
}

// expansion is what one file became. Its chunks' positions count from its start.
type expansion struct {
	Tokens []int32
	Media  []chunk
}

// keyMedia fills each chunk's positions with numbers that stand for it, as this projector encodes it.
func (p prompt) keyMedia(projector string) {
	for _, m := range p.media {
		words := hashWords([]byte(projector), m.Description)
		for i := range m.Tokens {
			p.tokens[m.At+i] = words[i%len(words)] | -1<<31
		}
	}
}

func hashWords(parts ...[]byte) []int32 {
	sum := sha256.Sum256(bytes.Join(parts, []byte{0}))
	words := make([]int32, len(sum)/4)
	_, _ = binary.Decode(sum[:], le, words) // the sizes fit
	return words
}

// withoutFiles replaces each file in a chat by an empty one, so that rendering it neither moves nor fetches any, and returns their hashes.
func withoutFiles(chat []byte) (_ []byte, hashes []string) {
	original := chat
	for i, message := range gjson.GetBytes(original, "messages").Array() {
		for j, part := range message.Get("content").Array() {
			kind, data := part.Get("type").Str, ""
			switch kind {
			case "image_url":
				if url := part.Get("image_url.url").Str; strings.HasPrefix(url, "data:") {
					_, data, _ = strings.Cut(url, ",")
				}
			case "input_audio":
				data = part.Get("input_audio.data").Str
			case "input_video", "video_url":
			default:
				continue
			}
			hashes = append(hashes, fileHash(data))
			empty := fields{"type": kind, kind: fields{"url": "data:image/png;base64,AA==", "data": "AA=="}}
			chat, _ = sjson.SetBytes(chat, fmt.Sprintf("messages.%d.content.%d", i, j), empty) // the path exists
		}
	}
	return chat, hashes
}

func fileHash(encoded string) string {
	file, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(encoded, "="))
	if err != nil || len(file) == 0 {
		return ""
	}
	sum := sha256.Sum256(file)
	return hex.EncodeToString(sum[:])
}

// expansionKey names a file after the tokens before it: some models number their images, or pad them by position.
func (r *run) expansionKey(s scope, before []int32, file string) cache.Chain {
	packed, _ := binary.Append(nil, le, before) // a fixed-size type
	ns := r.namespace(form{fingerprint: r.identity.Fingerprint, variant: expansionsVariant}, s)
	return cache.Chain{Namespace: ns, Tokens: hashWords([]byte(r.projector), []byte(file), packed)}
}

// withMedia joins a rendering's texts and its files' expansions, up to the first file that has none.
func (r *run) withMedia(ctx context.Context, s scope, rendered rendering) (p prompt) {
	for i, text := range rendered.texts {
		p.tokens = append(p.tokens, text...)
		if i == len(rendered.files) {
			break
		}
		e, known := r.expansionOf(ctx, r.expansionKey(s, p.tokens, rendered.files[i]))
		if !known {
			p.partial = true
			break
		}
		for _, m := range e.Media {
			m.At += len(p.tokens)
			p.media = append(p.media, m)
		}
		p.tokens = append(p.tokens, e.Tokens...)
	}
	return p
}

func (r *run) expansionOf(ctx context.Context, key cache.Chain) (e expansion, known bool) {
	e, known = r.expansions[fmt.Sprint(key)]
	if known {
		return e, true
	}
	var stored bytes.Buffer
	m := r.env.Store.MatchSnapshot(key)
	return e, m.Tokens > 0 && r.env.Store.LoadSnapshot(ctx, m, &stored) == nil && json.Unmarshal(stored.Bytes(), &e) == nil
}

// learnMedia notes what the files of a rendering became in a slot.
func (r *run) learnMedia(req *request, rendered rendering, made prompt) {
	for i, e := range expansionsIn(rendered, made) {
		key, store := r.expansionKey(req.scope, made.tokens[:e.at], rendered.files[i]), r.env.Store
		if r.expansions == nil || len(r.expansions) >= maxExpansions {
			r.expansions = map[string]expansion{}
		}
		r.expansions[fmt.Sprint(key)] = e.expansion
		encoded, _ := json.Marshal(e.expansion) // plain data
		store.Enqueue(int64(len(encoded)), func(ctx context.Context) error {
			return store.SaveSnapshot(ctx, key, int64(len(encoded)), bytes.NewReader(encoded))
		})
	}
}

type placedExpansion struct {
	expansion
	at int
}

// expansionsIn finds the leading files of a rendering in the tokens that the engine made of it.
func expansionsIn(rendered rendering, made prompt) (found []placedExpansion) {
	closing := closingTokens(rendered, made)
	at, media := 0, made.media
	for i, file := range rendered.files {
		text := rendered.texts[i]
		if file == "" || closing < 0 || cache.SharedTokens(made.tokens[at:], text) < len(text) {
			break
		}
		// The same file several times in a row has as many chunks each time.
		chunks := leading(media, func(m chunk) bool { return bytes.Contains(m.Description, []byte(file)) })
		chunks /= leading(rendered.files[i:], func(other string) bool { return other == file })
		if chunks == 0 {
			break
		}
		from, to := at+len(text), media[chunks-1].At+media[chunks-1].Tokens+closing
		if media[0].At < from || to > len(made.tokens) {
			break
		}
		e := expansion{Tokens: slices.Clone(made.tokens[from:to]), Media: slices.Clone(media[:chunks])}
		for j := range e.Media {
			e.Media[j].At -= from
		}
		found, at, media = append(found, placedExpansion{e, from}), to, media[chunks:]
	}
	return found
}

// closingTokens counts those that the engine puts after a file, or gives -1. It goes by the
// last file, because the text after that is never empty: it has the end of the template.
func closingTokens(rendered rendering, made prompt) int {
	const most = 32
	if len(made.media) == 0 || len(rendered.files) == 0 {
		return -1
	}
	last, text := made.media[len(made.media)-1], rendered.texts[len(rendered.files)]
	rest := made.tokens[last.At+last.Tokens:]
	for n := range min(most, len(rest)) {
		if cache.SharedTokens(rest[n:], text) == len(text) {
			return n
		}
	}
	return -1
}

func leading[T any](items []T, counts func(T) bool) (n int) {
	for n < len(items) && counts(items[n]) {
		n++
	}
	return n
}
