package profile

import (
	"context"
	"os"

	"rekindle/backend/llamacpp/internal/client"
	"rekindle/backend/llamacpp/internal/handover"
	"rekindle/backend/llamacpp/internal/slotfile"
)

// learnStructure studies the probe's slot file, and tries on an empty slot what the file cannot show.
func (e Engine) learnStructure(ctx context.Context, at int, c *handover.Copy) (s slotfile.Structure, err error) {
	window, chunked, err := e.measureWindow(ctx, at, c)
	if err != nil {
		return s, err
	}
	if s = c.Structure(window, chunked); s.Checkpoints {
		if s.Checkpoints, err = e.rebuildsFromCheckpoint(ctx, at, c, s); err != nil {
			return s, err
		}
	}
	_, err = e.Server.Erase(ctx, at)
	return s, err
}

// rebuildsFromCheckpoint reports whether the rows and a checkpoint make a slot that the engine resumes from.
func (e Engine) rebuildsFromCheckpoint(ctx context.Context, at int, c *handover.Copy, s slotfile.Structure) (bool, error) {
	c.Parts = c.Cut(s.Split(""), len(c.Tokens), true)
	src := c.Source(c.First(len(c.Tokens) - 1))
	if src.Tokens == 0 {
		return false, nil
	}
	if err := e.Folder.Restore(ctx, at, src); client.Refused(err) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	reply, err := e.Server.Predict(ctx, at, c.Tokens, true)
	return int(reply.Get("timings.cache_n").Int()) == src.Tokens, err
}

// measureWindow finds a sliding window without computing as many tokens. The engine saves only
// the cells within the window, so it is given the probe's cells spread out, and asked to save them.
func (e Engine) measureWindow(ctx context.Context, at int, c *handover.Copy) (window int, chunked bool, err error) {
	const (
		lastPosition = 1<<20 - 1 // the end of a chunk, for a model that has those
		widest       = 1 << 18
	)
	cells := c.WindowCells()
	if cells < len(c.Tokens) || cells < 3 {
		return cells, false, nil
	}
	// Cells up to inside positions before the last are within the window, and those from outside on are not.
	inside, outside := 0, widest
	for outside-inside > 1 {
		step := (outside - inside + cells - 2) / (cells - 1)
		kept, err := e.cellsKept(ctx, at, c, func(i int) int { return lastPosition - min(i, 1)*inside - i*step })
		if err != nil || kept == 0 || kept == cells {
			return 0, false, err // older builds save all the cells that they have
		}
		inside, outside = inside+(kept-1)*step, min(outside, inside+kept*step)
	}
	kept, err := e.cellsKept(ctx, at, c, func(i int) int { return lastPosition + 1 - i })
	return outside, kept == 1, err
}

// cellsKept restores the probe's file with the window's cells at other positions, and counts those that a save keeps.
func (e Engine) cellsKept(ctx context.Context, at int, c *handover.Copy, position func(fromLast int) int) (int, error) {
	err := e.Folder.Restore(ctx, at, handover.Source{Tokens: len(c.Tokens), Write: func(_ context.Context, file *os.File) error {
		return c.WriteWithWindowAt(file, position)
	}})
	if client.Refused(err) {
		return 0, nil
	} else if err != nil {
		return 0, err
	}
	saved, err := e.Folder.Save(ctx, &handover.Saving{Slot: at})
	if err != nil {
		return 0, err
	}
	defer saved.Release()
	return saved.WindowCells(), nil
}
