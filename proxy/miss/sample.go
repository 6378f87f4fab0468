package miss

import (
	"math"
	"math/rand/v2"

	"rekindle/proxy/stats"
	"rekindle/proxy/wire"
)

// This file recognises text within a message that an earlier prompt had too, but after something else:
// passages in another order, or a document below the time of day. Hashes of whole messages cannot.

const (
	sampleSize = 12
	// stretchBytes is how much text a rolling hash covers, since each byte shifts it by one bit.
	stretchBytes = 64
	// leastKnown stretches in common are no accident.
	leastKnown = 3
	// mostRelated bounds the prompts that are compared, because a stretch's "before" is the same by chance once in 256.
	mostRelated = 4
)

// sample is a MinHash of a text: of all its stretches, the one with the lowest hash in each of a few classes.
// Two texts have the same stretch in about as many classes as they have text in common, wherever that stands.
type sample [sampleSize]stretch

type stretch struct {
	text   uint16 // a hash of it; 0 if the class has none
	before uint8  // a hash of all the text up to its end
}

// byteHashes must never change, since samples are stored.
var byteHashes = func() (table [256]uint64) {
	random := rand.NewPCG(1, 1)
	for i := range table {
		table[i] = random.Uint64()
	}
	return table
}()

// sampleOf leaves out the tools and system prompts.
func sampleOf(parts []wire.Part, hashed []part) (s sample) {
	const mix = 0x9E3779B97F4A7C15
	var lowest [sampleSize]uint32
	for i := range lowest {
		lowest[i] = math.MaxUint32
	}
	var rolling, before uint64
	read := 0
	for i, p := range parts {
		if hashed[i].instructs() {
			continue
		}
		p.Walk(func(wire.Role) {}, func(_ wire.Piece, text string) {
			for at := range len(text) {
				rolling = rolling<<1 + byteHashes[text[at]]
				before += rolling ^ rolling>>29
				class, hash := rolling>>32*sampleSize>>32, uint32(rolling*mix>>32)
				if hash < lowest[class] && read+at >= stretchBytes {
					lowest[class], s[class] = hash, stretch{max(uint16(rolling>>40), 1), uint8((before ^ before>>31) * mix >> 56)}
				}
			}
			read += len(text)
		})
	}
	return s
}

func (s *sample) inCommon(other *sample) (n int) {
	for i, own := range s {
		if own.text != 0 && own.text == other[i].text {
			n++
		}
	}
	return n
}

// knownTextAfterChange is the miss of a last turn whose text was mostly sent before, though not after what now precedes it.
func (d *diagnosis) knownTextAfterChange() *stats.Miss {
	// Each prompt of a list stands alone, and an editor's chunks come in an order that no user chooses.
	if d.Request.Prompts > 1 || d.Request.Format == wire.Infill {
		return nil
	}
	own := &d.now.sample
	var related []sample
	if d.earlier != nil {
		related = append(related, d.earlier.sample)
	}
	for _, h := range d.latest {
		if len(related) < mostRelated && h.model == d.now.model && own.inCommon(&h.sample) >= leastKnown {
			related = append(related, h.sample)
		}
	}
	known, changed := 0, 0 // of the stretches that come after a change
	for i, s := range own {
		seen, inPlace := false, s.text == 0
		for _, other := range related {
			seen, inPlace = seen || other[i].text == s.text, inPlace || other[i] == s
		}
		if !inPlace {
			if changed++; seen {
				known++
			}
		}
	}
	if known < leastKnown || 3*known < changed {
		return nil
	}
	// The classes count the text that only the earlier prompt had too, which is taken to be as much as is new in this one.
	first := d.now.lastTurn()
	for first < len(d.now.parts)-1 && (d.now.parts[first].instructs() || first < wholeParts(d.Request, d.sharedHash())) {
		first++
	}
	computed := d.PromptTokens - max(d.CachedTokens, d.tokensIn(bytesBefore(d.Request, first)))
	return &stats.Miss{
		Reason:  stats.Reason{Cause: stats.Diverged, At: stats.InMessage, Pattern: stats.KnownText},
		Message: new(d.Request.Parts[first].Index), Tokens: computed * 2 * known / (changed + known),
	}
}
