package llamacpp

import (
	"testing"
	"testing/synctest"
)

func TestASaveInTheBackgroundWaitsWhileItsModelIsBeingUnloaded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		router := newRouter()
		router.leaving = "a"
		ended := map[string]chan struct{}{"a": make(chan struct{}), "b": make(chan struct{}), "": make(chan struct{})}
		for model, done := range ended {
			go func() {
				(&run{life: t.Context(), server: server{model: model}}).saveWhileLoaded(router)
				close(done)
			}()
		}
		synctest.Wait()
		if isClosed(ended["a"]) || !isClosed(ended["b"]) || !isClosed(ended[""]) {
			t.Error("only the model that is leaving must wait")
		}
		router.change(func() { router.leaving = "" })
		<-ended["a"]
	})
}
