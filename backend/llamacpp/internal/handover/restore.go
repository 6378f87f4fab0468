package handover

import (
	"context"
	"slices"

	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/backend/llamacpp/internal/slotfile"
)

// Ready is a slot file that the engine can be told to restore. It must be closed.
type Ready struct {
	Tokens int

	folder *Folder
	file   namedFile
	size   int64
	whole  *Copy // if the file is this copy's own
	failed bool
}

// Build writes a source to a file. It needs no engine, and may read the disk and the bucket.
func (f *Folder) Build(ctx context.Context, src Source, memoryOnly bool) (_ *Ready, err error) {
	// Only a save tries a link out, since a restore that fails empties its slot.
	file, inMemory := namedFile{}, f.LinksWork()
	if inMemory {
		if file, err = f.inMemory(src.Bytes, f.takeSpare(src.Bytes)); err != nil {
			f.noteNotInMemory(err)
		}
	}
	if !inMemory || err != nil {
		if memoryOnly {
			return nil, ErrNotInMemory
		}
		if file, err = f.onDisk(); err != nil {
			return nil, err
		}
	}
	r := &Ready{Tokens: src.Tokens, folder: f, file: file, failed: true}
	if err := src.Write(ctx, file.File); err != nil {
		r.Close()
		return nil, err
	}
	info, err := file.Stat()
	if err != nil {
		r.Close()
		return nil, err
	}
	r.size, r.failed = info.Size(), false
	return r, nil
}

// Lend makes the copy with this Holding ready as it is.
func (f *Folder) Lend(h *placement.Holding) (*Ready, *Copy, error) {
	copies := f.Tier.list()
	at := slices.IndexFunc(copies, func(c *Copy) bool { return c.Holding == h })
	if at < 0 || !copies[at].acquire() {
		return nil, nil, ErrGone
	}
	c := copies[at]
	file, err := f.link(c.file)
	if err != nil {
		c.Release()
		return nil, nil, err
	}
	return &Ready{Tokens: len(c.Tokens), folder: f, file: file, size: c.Size, whole: c}, c, nil
}

// Load has the engine fill a slot from the file.
func (r *Ready) Load(ctx context.Context, slot int) error {
	r.folder.Store.CountHandover(r.size)
	err := r.folder.Server.Restore(ctx, slot, r.file.name, r.Tokens)
	r.failed = r.failed || err != nil
	return err
}

// Parse reads the file back.
func (r *Ready) Parse() (*slotfile.File, error) { return slotfile.Parse(r.file.File, r.size) }

// Keep turns a file that was built into a copy, in place of Close.
func (r *Ready) Keep() (*Copy, error) {
	r.file.unlink()
	c, err := newCopy(r.file.File, r.file.inMemory)
	if err != nil {
		r.file.Close()
	}
	return c, err
}

// Close does nothing to a nil Ready.
func (r *Ready) Close() {
	if r == nil {
		return
	}
	r.file.unlink()
	switch {
	case r.whole != nil:
		r.whole.Release()
	case !r.failed && r.file.inMemory && r.size >= minSpareBytes: // after an error the engine may still be reading it
		r.folder.keepSpare(r.file.File, r.size)
	default:
		r.folder.Workers.Go(func() { r.file.Close() }) // freeing a large file's pages takes a while
	}
}

// Restore builds a source and loads it at once.
func (f *Folder) Restore(ctx context.Context, slot int, src Source) error {
	r, err := f.Build(ctx, src, false)
	if err != nil {
		return err
	}
	defer r.Close()
	return r.Load(ctx, slot)
}
