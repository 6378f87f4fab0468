package prompt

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

	"rekindle/backend/llamacpp/internal/client"
	"rekindle/cache"
)

// Only the engine knows how it cuts an image up and which tokens it puts around
// it, and no route tells. So the first slot that holds an image shows what it
// became, and that expansion is stored under the image's SHA-256. The engine compares
// that hash itself before it reuses the image's KV, so a wrong expansion costs only a miss.

// MediaVariant names the namespace of the expansions.
const MediaVariant = "media"

const maxExpansions = 1024 // in memory

var le = binary.LittleEndian

// Chunk is a run of positions that hold an image or a sound, or a tile of one.
type Chunk struct {
	At, Tokens  int
	Description []byte // the engine's own: the file's SHA-256, and how it was cut up
}

// expansion is what one file became. Its chunks' positions count from its start.
type expansion struct {
	Tokens []int32
	Media  []Chunk
}

// KeyMedia fills each chunk's positions with numbers that stand for it, as this projector encodes it.
func (p Prompt) KeyMedia(projector string) {
	for _, m := range p.Media {
		words := hashWords([]byte(projector), m.Description)
		for i := range m.Tokens {
			p.Tokens[m.At+i] = words[i%len(words)] | -1<<31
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
			empty := client.Fields{"type": kind, kind: client.Fields{"url": "data:image/png;base64,AA==", "data": "AA=="}}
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
func (r *Reader) expansionKey(ns cache.Namespace, before []int32, file string) cache.Chain {
	packed, _ := binary.Append(nil, le, before) // a fixed-size type
	return cache.Chain{Namespace: ns, Tokens: hashWords([]byte(r.Projector), []byte(file), packed)}
}

// withMedia joins a rendering's texts and its files' expansions, up to the first file that has none.
func (r *Reader) withMedia(ctx context.Context, ns cache.Namespace, rendered Rendering) (p Prompt) {
	for i, text := range rendered.texts {
		p.Tokens = append(p.Tokens, text...)
		if i == len(rendered.files) {
			break
		}
		e, known := r.expansionOf(ctx, r.expansionKey(ns, p.Tokens, rendered.files[i]))
		if !known {
			p.Partial = true
			break
		}
		for _, m := range e.Media {
			m.At += len(p.Tokens)
			p.Media = append(p.Media, m)
		}
		p.Tokens = append(p.Tokens, e.Tokens...)
	}
	return p
}

func (r *Reader) expansionOf(ctx context.Context, key cache.Chain) (e expansion, known bool) {
	e, known = recall(r, &r.expansions, fmt.Sprint(key))
	if known {
		return e, true
	}
	var stored bytes.Buffer
	m := r.Store.MatchSnapshot(key)
	known = m.Tokens > 0 && r.Store.LoadSnapshot(ctx, m, &stored) == nil && json.Unmarshal(stored.Bytes(), &e) == nil
	return e, known
}

// learnMedia notes what the files of a rendering became in a slot.
func (r *Reader) learnMedia(requestID string, ns cache.Namespace, rendered Rendering, made Prompt, keep bool) {
	for i, e := range expansionsIn(rendered, made) {
		key := r.expansionKey(ns, made.Tokens[:e.at], rendered.files[i])
		remember(r, &r.expansions, maxExpansions, fmt.Sprint(key), e.expansion)
		if !keep {
			continue
		}
		encoded, _ := json.Marshal(e.expansion) // plain data
		r.Store.Enqueue(int64(len(encoded)), func(ctx context.Context) error {
			return r.Store.SaveSnapshot(cache.ForRequest(ctx, requestID), key, int64(len(encoded)), bytes.NewReader(encoded))
		})
	}
}

type placedExpansion struct {
	expansion
	at int
}

// expansionsIn finds the leading files of a rendering in the tokens that the engine made of it.
func expansionsIn(rendered Rendering, made Prompt) (found []placedExpansion) {
	closing := closingTokens(rendered, made)
	at, media := 0, made.Media
	for i, file := range rendered.files {
		text := rendered.texts[i]
		if file == "" || closing < 0 || cache.SharedTokens(made.Tokens[at:], text) < len(text) {
			break
		}
		// The same file several times in a row has as many chunks each time.
		chunks := leading(media, func(m Chunk) bool { return bytes.Contains(m.Description, []byte(file)) })
		chunks /= leading(rendered.files[i:], func(other string) bool { return other == file })
		if chunks == 0 {
			break
		}
		from, to := at+len(text), media[chunks-1].At+media[chunks-1].Tokens+closing
		if media[0].At < from || to > len(made.Tokens) {
			break
		}
		e := expansion{Tokens: slices.Clone(made.Tokens[from:to]), Media: slices.Clone(media[:chunks])}
		for j := range e.Media {
			e.Media[j].At -= from
		}
		found, at, media = append(found, placedExpansion{e, from}), to, media[chunks:]
	}
	return found
}

// closingTokens counts those that the engine puts after a file, or gives -1. It goes by the
// last file, because the text after that is never empty: it has the end of the template.
func closingTokens(rendered Rendering, made Prompt) int {
	const most = 32
	if len(made.Media) == 0 || len(rendered.files) == 0 {
		return -1
	}
	last, text := made.Media[len(made.Media)-1], rendered.texts[len(rendered.files)]
	rest := made.Tokens[last.At+last.Tokens:]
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
