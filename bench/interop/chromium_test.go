package interop_test

import (
	"bufio"
	"encoding/json"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A browser is headless Chromium, controlled with the DevTools protocol over two pipes.
type browser struct {
	t         *testing.T
	commands  *os.File
	responses *bufio.Reader
	lastID    int
}

// A window is one page of a browser.
type window struct {
	*browser
	target, session string
}

type params = map[string]any

func startBrowser(t *testing.T) *browser {
	args := []string{
		"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
		"--disable-component-update", "--disable-sync", "--remote-debugging-pipe", "--user-data-dir=" + t.TempDir(),
		"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
	}
	if os.Geteuid() == 0 {
		args = append(args, "--no-sandbox") // Chromium requires this flag to run as root
	}
	cmd := requireCommand(t, "chromium", args...)
	childCommands, commands, err := os.Pipe()
	require.NoError(t, err)
	defer childCommands.Close()
	responses, childResponses, err := os.Pipe()
	require.NoError(t, err)
	defer childResponses.Close()
	require.NoError(t, responses.SetDeadline(time.Now().Add(2*time.Minute)))

	cmd.ExtraFiles = []*os.File{childCommands, childResponses}
	cmd.Cancel, cmd.WaitDelay = commands.Close, 20*time.Second // Chromium exits cleanly at EOF on the command pipe
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		cmd.Wait()
		responses.Close()
	})
	return &browser{t: t, commands: commands, responses: bufio.NewReader(responses)}
}

// sendCommand sends a command and decodes its response into result, unless result is nil. It skips events.
func (b *browser) sendCommand(session, method string, p params, result any) {
	b.t.Helper()
	b.lastID++
	command, err := json.Marshal(params{"id": b.lastID, "sessionId": session, "method": method, "params": p})
	require.NoError(b.t, err)
	_, err = b.commands.Write(append(command, 0))
	require.NoError(b.t, err)
	for {
		text, err := b.responses.ReadBytes(0)
		require.NoError(b.t, err, "waiting for %s %v", method, p)
		var response struct {
			ID            int
			Result, Error json.RawMessage
		}
		require.NoError(b.t, json.Unmarshal(text[:len(text)-1], &response))
		if response.ID != b.lastID {
			continue
		}
		require.Empty(b.t, string(response.Error), method)
		if result != nil {
			require.NoError(b.t, json.Unmarshal(response.Result, result))
		}
		return
	}
}

const windowWidth, windowHeight = 600, 300

func (b *browser) openWindow(url string) window {
	return b.openDevice(url, windowWidth, windowHeight, false)
}

// openPhone opens url in a window of 390x720 with a touch screen.
func (b *browser) openPhone(url string) window { return b.openDevice(url, 390, 720, true) }

func (b *browser) openDevice(url string, width, height int, isMobile bool) window {
	var ids struct{ TargetID, SessionID string }
	b.sendCommand("", "Target.createTarget", params{"url": "about:blank", "newWindow": true}, &ids)
	b.sendCommand("", "Target.attachToTarget", params{"targetId": ids.TargetID, "flatten": true}, &ids)
	size := params{"width": width, "height": height, "deviceScaleFactor": 1, "mobile": isMobile}
	b.sendCommand(ids.SessionID, "Emulation.setDeviceMetricsOverride", size, nil)
	b.sendCommand(ids.SessionID, "Emulation.setTouchEmulationEnabled", params{"enabled": isMobile}, nil)
	b.sendCommand(ids.SessionID, "Page.navigate", params{"url": url}, nil)
	return window{b, ids.TargetID, ids.SessionID}
}

// evaluateScript returns the value of script as JSON. If the value is a promise, it is awaited.
func (w window) evaluateScript(script string) string {
	w.t.Helper()
	var response struct {
		Result           struct{ Value json.RawMessage }
		ExceptionDetails json.RawMessage
	}
	w.sendCommand(w.session, "Runtime.evaluate", params{"expression": script, "awaitPromise": true, "returnByValue": true}, &response)
	require.Empty(w.t, string(response.ExceptionDetails))
	return string(response.Result.Value)
}

// waitUntil polls the JavaScript expression condition until it is true, for at most 30 s.
func (w window) waitUntil(condition string) {
	w.t.Helper()
	for deadline := time.Now().Add(30 * time.Second); w.evaluateScript("!!("+condition+")") != "true"; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			require.FailNow(w.t, "timeout", "condition: %s\npage: %s", condition, w.evaluateScript("document.body.innerText"))
		}
	}
}

func (w window) movePointer(x, y int) {
	w.sendCommand(w.session, "Input.dispatchMouseEvent", params{"type": "mouseMoved", "x": x, "y": y}, nil)
}

func (w window) tapScreen(x, y int) {
	w.sendCommand(w.session, "Input.dispatchTouchEvent", params{"type": "touchStart", "touchPoints": []params{{"x": x, "y": y}}}, nil)
	w.sendCommand(w.session, "Input.dispatchTouchEvent", params{"type": "touchEnd", "touchPoints": []params{}}, nil)
}

func (w window) enableDarkMode() {
	w.sendCommand(w.session, "Emulation.setEmulatedMedia", params{"features": []params{{"name": "prefers-color-scheme", "value": "dark"}}}, nil)
}

func (w window) captureScreenshot() []byte {
	var png struct{ Data []byte }
	w.sendCommand(w.session, "Page.captureScreenshot", params{}, &png)
	return png.Data
}

func (w window) close() { w.sendCommand("", "Target.closeTarget", params{"targetId": w.target}, nil) }
