package backend

// SaveStatus is an Adapter that can tell when it saves nothing, which /stats then reports.
type SaveStatus interface {
	// WhyNotSaving names the cause and, if there is one, the fix. It is "" while
	// KV is saved, or nothing is known yet. It must not wait for the engine.
	WhyNotSaving() string
}
