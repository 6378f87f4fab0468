package rigtest

import (
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
)

// Chromium gives the options of a headless browser that reaches only this machine.
func Chromium(t testing.TB) []chromedp.ExecAllocatorOption {
	t.Helper()
	for _, name := range []string{os.Getenv("CHROMIUM"), "chromium", "chromium-browser", "google-chrome"} {
		if path, err := exec.LookPath(name); err == nil {
			return append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(path), chromedp.StartTimeout(2*time.Minute),
				chromedp.DisableGPU, chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true), chromedp.Flag("hide-scrollbars", true),
				chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"), // the page must need no network
				chromedp.Flag("no-sandbox", os.Geteuid() == 0))
		}
	}
	t.Fatal("no Chromium on PATH or in CHROMIUM; run `make test-tools`")
	return nil
}
