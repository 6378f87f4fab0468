package process

import "time"

// AwaitGroupExit waits for a killed group's workers, and for the threads of a
// leader that already counts as gone: they hold its memory and its port.
func AwaitGroupExit(leader int) {
	const patience = 10 * time.Second
	for start := time.Now(); groupAlive(leader) && time.Since(start) < patience; {
		time.Sleep(5 * time.Millisecond)
	}
}
