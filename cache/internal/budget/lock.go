package budget

import (
	"context"
	"errors"
	"time"
)

var errBusy = errors.New("the store is busy compacting or indexing")

// lock takes the write lock for work that may take long.
func (b *Budget) lock(ctx context.Context) error {
	free := b.writing.TryLock() // ctx bounds only a wait
	if !free {
		if err := b.writing.Lock(ctx); err != nil {
			return err
		}
	}
	b.busySince.Store(new(time.Now()))
	return nil
}

// lockUnlessBusy is lock, but gives up once the lock has been held for upkeep for too long. It does wait for other saves.
func (b *Budget) lockUnlessBusy(ctx context.Context) error {
	for {
		if since := b.busySince.Load(); since != nil && time.Since(*since) > b.maxBusyWait {
			return errBusy
		}
		attempt, cancel := context.WithTimeout(ctx, max(b.maxBusyWait/8, time.Millisecond))
		err := b.lock(attempt)
		cancel()
		if err == nil || ctx.Err() != nil {
			return err
		}
	}
}

// lockForSave takes the write lock and prepares for a write. After an error the lock is not held.
func (b *Budget) lockForSave(ctx context.Context, dropIfBusy bool) error {
	lock := b.lock
	if dropIfBusy {
		lock = b.lockUnlessBusy
	}
	if err := lock(ctx); err != nil {
		return err
	}
	if dropIfBusy {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, b.maxBusyWait, errBusy)
		defer cancel()
	}
	err := b.prepare(ctx)
	if err == nil {
		b.busySince.Store(nil)
		return nil
	}
	b.unlock()
	if errors.Is(err, context.DeadlineExceeded) && errors.Is(context.Cause(ctx), errBusy) {
		b.store.RequestUpkeep() // which has the time
		return errBusy
	}
	return err
}

func (b *Budget) unlock() {
	b.publishUsage()
	b.busySince.Store(nil)
	b.writing.Unlock()
}

// Exclusively runs work as the only writer, once the file has been checked, repaired and indexed.
func (b *Budget) Exclusively(ctx context.Context, work func() error) error {
	if err := b.lock(ctx); err != nil {
		return err
	}
	defer b.unlock()
	if err := b.prepare(ctx); err != nil {
		return err
	}
	return work()
}
