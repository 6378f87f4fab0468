package budget

import (
	"context"
	"errors"
	"time"
)

var errBusy = errors.New("the store is busy compacting or indexing")

// lock takes the write lock for work that may take long.
func (b *Budget) lock(ctx context.Context) error {
	free := b.writing.TryAcquire(1) // ctx bounds only a wait
	if !free {
		if err := b.writing.Acquire(ctx, 1); err != nil {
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
	b.startup.await(ctx, startupWait)
	lock := b.lock
	if dropIfBusy {
		lock = b.lockUnlessBusy
	}
	if err := lock(ctx); err != nil {
		return err
	}
	if b.maySaveEarly() {
		b.measureRoom()
		b.busySince.Store(nil)
		return nil
	}
	if err := b.unlessSlow(ctx, dropIfBusy, b.prepare); err != nil {
		b.unlock()
		return err
	}
	if b.Disk().spare() < 0 {
		b.store.RequestUpkeep()
	}
	return nil
}

// unlessSlow runs work for a save that holds the write lock. With dropIfBusy it gives up after maxBusyWait.
func (b *Budget) unlessSlow(ctx context.Context, dropIfBusy bool, work func(context.Context) error) error {
	b.busySince.Store(new(time.Now()))
	defer b.busySince.Store(nil)
	if dropIfBusy {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, b.maxBusyWait, errBusy)
		defer cancel()
	}
	err := work(ctx)
	if errors.Is(err, context.DeadlineExceeded) && errors.Is(context.Cause(ctx), errBusy) {
		b.store.RequestUpkeep() // which has the time
		return errBusy
	}
	return err
}

func (b *Budget) unlock() {
	b.publishUsage()
	b.busySince.Store(nil)
	b.writing.Release(1)
}

// Exclusively runs work as the only writer, once the file has been checked, repaired and indexed.
func (b *Budget) Exclusively(ctx context.Context, work func() error) error {
	if err := b.startup.end(ctx); err != nil { // without the lock, so that early saves go on
		return err
	}
	if err := b.lock(ctx); err != nil {
		return err
	}
	defer b.unlock()
	if err := b.prepare(ctx); err != nil {
		return err
	}
	return work()
}
