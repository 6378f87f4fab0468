package origin

import "slices"

// join makes one of the conversations that a prompt continues, and returns it, or nil if there is none.
// repeated lists the openings in the prompt that have been sent more than once, this time included.
func (l *Log) join(turns []uint64) (joined *conversation, repeated []uint64) {
	for i, end := range turns {
		c := l.byEnd[end]
		if opener := l.anyWithOpening(end); opener != nil {
			if i == len(turns)-1 && joined == nil && !opener.Repeated.has(end) {
				opener.Repeated.add(end)
				l.keep(opener)
			}
			if opener.Repeated.has(end) {
				repeated = append(repeated, end)
				continue
			}
			c = opener
		}
		switch {
		case c == nil || c == joined:
		case joined == nil:
			joined = c
		default:
			joined.absorb(c)
			l.index(joined)
			l.forget(c)
		}
	}
	return joined, repeated
}

// anyWithOpening may choose any, because an opening that several have is marked as repeated in each.
func (l *Log) anyWithOpening(end uint64) *conversation {
	for c := range l.byOpening[end] {
		return c
	}
	return nil
}

// noteTurns lets later prompts find the conversation that this one has been entered in.
func (l *Log) noteTurns(c *conversation, turns, repeated []uint64, continues bool) {
	if len(turns) == 0 {
		return
	}
	for _, end := range repeated {
		l.addOpening(c, end)
	}
	c.Repeated.add(repeated...)
	switch end := turns[len(turns)-1]; {
	case !continues:
		l.addOpening(c, end)
	case !c.Openings.has(end):
		c.Ends.add(end)
		l.byEnd[end] = c
	}
}

func (l *Log) addOpening(c *conversation, end uint64) {
	if l.byOpening[end] == nil {
		l.byOpening[end] = map[*conversation]bool{}
	}
	l.byOpening[end][c] = true
	c.Openings.add(end)
}

// sameOpening divides the others with c's opening into those that are taken for its retries, and those that stay.
// While only one of them all has gone on, they may be one person's. A kept response may be another's even then.
func (l *Log) sameOpening(c *conversation) (retries, staying []*conversation) {
	var all []*conversation
	continued := 0
	l.each(func(other *conversation) {
		if slices.ContainsFunc(c.Repeated, other.Openings.has) {
			all = append(all, other)
			if other.Continued {
				continued++
			}
		}
	})
	for _, other := range all {
		// Turns are sampled, so prompts from one template may look the same. Under one model their records tell them apart.
		lookAlike := !c.Continued && !other.Continued && c.Model == other.Model && !slices.ContainsFunc(c.Records, other.Records.has)
		switch {
		case other == c:
		case continued > 1 || len(other.Responses) > 0 || lookAlike:
			staying = append(staying, other)
		default:
			retries = append(retries, other)
		}
	}
	return retries, staying
}
