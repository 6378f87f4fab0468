package placement

import (
	"slices"

	"rekindle/backend/internal/snapshots"
	"rekindle/cache"
)

// A prefill can be done in steps: each is a task of rekindle's own for a prefix of the prompt, and the request
// itself comes last. No token is computed twice, and the slot can be copied, or gets a checkpoint, after each.

const (
	// NearTokens is how far before a wanted place a state may stand and still count as that place's.
	NearTokens = 16
	// Each step leaves two checkpoints in the engine's memory, and on a large Gemma one is hundreds of MiB.
	mostPlaces = 2
	// Where each snapshot needs a copy of the whole slot, one is taken only for this part of the prompt or more.
	copyFraction = 32
)

// Landmarks is what is known of a prompt beyond its tokens. The functions ask the engine, so they are called only if needed.
type Landmarks struct {
	SystemEnd, LastUserStart func() int
	Tail                     int  // tokens at the end that the next turn will not repeat
	Seen                     int  // how much of it the store has rows for
	Shared                   int  // how much of it a waiting request needs too
	Opening                  bool // many conversations are going to start with it
	StateBytes, TokenBytes   int64
}

// Steps is how a prefill is cut up.
type Steps struct {
	Stops   []int // in order
	Lasting []int // the places that other conversations are likely to start from
	// CheckpointsSuffice means that the next turn can resume from one of the engine's own checkpoints.
	CheckpointsSuffice bool
}

// Steps plans the prefill of a launch.
func (e Engine) Steps(req Request, p Plan, marks Landmarks) (s Steps) {
	if e.Stateful {
		s = e.snapshotSteps(req, p, marks)
	}
	if shared := min(marks.Shared, req.Resumable()); shared-p.Have >= SharedPrefill {
		s.Stops = append(s.Stops, shared)
	}
	if e.Stateful && len(s.Stops) > 0 {
		s.Stops = append(s.Stops, e.skippedCheckpoints(req, p, marks, slices.Max(s.Stops))...)
	}
	slices.Sort(s.Stops)
	return s
}

// snapshotSteps stops at the policy's places where the engine leaves no checkpoint by itself.
func (e Engine) snapshotSteps(req Request, p Plan, marks Landmarks) (s Steps) {
	wanted := snapshots.Prompt{
		Tokens: len(req.Tokens), LastMessageEnd: len(req.Tokens) - marks.Tail, Fork: marks.Seen, Opening: marks.Opening,
		StateBytes: marks.StateBytes, TokenBytes: marks.TokenBytes,
	}
	if h := p.From; h != nil {
		wanted.Resumed, wanted.Fork = h.CheckpointBy(p.Have), max(marks.Seen, cache.SharedTokens(h.Tokens, req.Tokens))
		if p.Have == len(h.Tokens) {
			wanted.Resumed = p.Have
		}
	}
	if p.Have < wanted.Tokens/2 {
		wanted.SystemEnd = marks.SystemEnd()
	}
	var own []int
	if e.Checkpoints {
		own, wanted.Most = e.OwnCheckpoints(req, wanted.Tokens), mostPlaces
		s.CheckpointsSuffice = len(own) > 0 && own[len(own)-1] <= wanted.LastMessageEnd
		if marks.Opening {
			wanted.Most++
		}
	}
	last := wanted.Resumed
	for _, place := range snapshots.Places(wanted) {
		if place.Lasting {
			s.Lasting = append(s.Lasting, place.At)
		}
		covered := slices.ContainsFunc(own, func(at int) bool { return at <= place.At && place.At < at+NearTokens })
		// The next keystroke changes an infill's end.
		wasted := req.Infill && !place.Lasting
		if !covered && !wasted && (e.Checkpoints || place.Lasting || (place.At-last)*copyFraction >= place.At) {
			s.Stops, last = append(s.Stops, place.At), place.At
		}
	}
	return s
}

// skippedCheckpoints lists where the engine would take checkpoints in the stretch that the steps compute.
// It takes them only within the request itself, so steps must end there too.
func (e Engine) skippedCheckpoints(req Request, p Plan, marks Landmarks, lastStop int) []int {
	places := e.OwnCheckpoints(req, len(req.Tokens))
	if e.Checkpoints && lastStop-p.Have >= 2*snapshots.MinGap {
		places = append(places, marks.LastUserStart())
	}
	return slices.DeleteFunc(places, func(at int) bool { return at < p.Have+snapshots.MinGap || at > lastStop-NearTokens })
}

// Next takes the stop for the next step off the list. It is 0 if the rest is for the request itself.
func (s *Steps) Next(req Request, p Plan) int {
	text := min(req.Text(), req.Resumable()) // a step is given tokens, so it takes no image
	s.Stops = slices.DeleteFunc(s.Stops, func(at int) bool { return at > text || cutsBack(at, p) })
	if len(s.Stops) == 0 || p.Hinted {
		return 0
	}
	stop := s.Stops[0]
	s.Stops = slices.DeleteFunc(s.Stops, func(at int) bool { return at < stop+NearTokens })
	return stop
}

// cutsBack reports whether a step that stops here would make the engine discard tokens that the request could use.
func cutsBack(at int, p Plan) bool {
	h := p.From
	switch {
	case h == nil:
		return false
	case p.Have == len(h.Tokens) && h.Length > p.Have: // the request is likely to repeat the reply
		return at <= h.Length
	}
	// A stop just at what the engine has makes it compute the last token again, which only a window allows.
	return at < p.Have || at == p.Have && at <= h.Shortest
}
