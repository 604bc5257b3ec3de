package interop_test

import (
	"context"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	gorilla "github.com/gorilla/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var screenshotDirectory = flag.String("screenshots", "", "save screenshots of examples/rooms in this `directory`")

func (w window) saveScreenshot(name string) {
	if *screenshotDirectory != "" {
		require.NoError(w.t, os.WriteFile(filepath.Join(*screenshotDirectory, name), w.captureScreenshot(), 0o666))
	}
}

func (w window) waitForText(text string) {
	w.t.Helper()
	w.waitUntil(fmt.Sprintf("document.body?.innerText.includes(%q)", text))
}

// startRooms builds and runs the server in dir, which is relative to the repository's root.
func startRooms(t *testing.T, dir string) (server *exec.Cmd, url string) {
	path := filepath.Join(t.TempDir(), "rooms")
	out, err := exec.Command("go", "build", "-buildvcs=false", "-o", path, "github.com/bartender/bartender/"+dir).CombinedOutput()
	require.NoError(t, err, string(out))
	server = exec.CommandContext(t.Context(), path, "-addr", "127.0.0.1:0")
	server.Dir = ".."
	return server, startAndWaitForOutput(t, server, "listening on ")
}

// Both servers must pass the same test, so that their line counts are comparable.
func TestTwoWindowsShareARoom(t *testing.T) {
	for _, dir := range []string{"examples/rooms", "bench/rooms"} {
		t.Run(dir, func(t *testing.T) {
			b := startBrowser(t)
			server, url := startRooms(t, dir)
			first := b.openWindow(url)
			first.waitForText("You are alone")
			second := b.openWindow(url)
			second.waitForText("2 visitors")
			first.movePointer(150, 180)
			second.movePointer(420, 135)
			first.waitUntil(buildPointersCondition("You 150 180", "Visitor 2 420 135"))
			second.waitUntil(buildPointersCondition("Visitor 1 150 180", "You 420 135"))
			assert.JSONEq(t, `{"1": {"X": 250, "Y": 600}, "2": {"X": 700, "Y": 450}}`, first.evaluateScript(`fetch("pointers").then(r => r.json())`))
			if dir == "examples/rooms" {
				first.saveScreenshot("rooms.png")
			}
			second.close()
			first.waitUntil(buildPointersCondition("You 150 180"))

			third, _, err := gorilla.DefaultDialer.Dial(strings.Replace(url, "http", "ws", 1)+"join", nil)
			require.NoError(t, err)
			defer third.Close()
			require.NoError(t, server.Process.Signal(os.Interrupt))
			for err == nil {
				_, _, err = third.ReadMessage()
			}
			assert.True(t, gorilla.IsCloseError(err, gorilla.CloseGoingAway), err)
			first.waitForText("connection was lost")
		})
	}
}

func TestRoomsVisitorLeavesOnNavigationAndRejoinsFromBackForwardCache(t *testing.T) {
	b := startBrowser(t)
	_, url := startRooms(t, "examples/rooms")
	observer := b.openWindow(url)
	observer.waitForText("You are alone")
	visitor := b.openWindow(url)
	visitor.waitForText("2 visitors")
	visitor.evaluateScript(`addEventListener("pageshow", e => window.isRestored = e.persisted); document.querySelector("a").click()`)
	observer.waitForText("You are alone")
	visitor.waitUntil(`location.pathname === "/pointers" && document.readyState === "complete"`)
	visitor.evaluateScript("history.back()")
	visitor.waitUntil("window.isRestored")
	visitor.waitForText("2 visitors")
	observer.waitForText("Visitor 3")
}

func TestRoomsPointersAtEdgesAreVisibleAndDoNotDisplaceTaps(t *testing.T) {
	b := startBrowser(t)
	_, url := startRooms(t, "examples/rooms")
	phone := b.openPhone(url)
	phone.waitForText("You are alone")
	for _, move := range []string{`{"X":1000,"Y":500}`, `{"X":5000,"Y":5000}`, `{"X":0,"Y":1000}`} {
		conn, _, err := gorilla.DefaultDialer.Dial(strings.Replace(url, "http", "ws", 1)+"join", nil)
		require.NoError(t, err)
		defer conn.Close()
		require.NoError(t, conn.WriteMessage(gorilla.TextMessage, []byte(move)))
		go func() {
			for err == nil { // reading answers the server's pings
				_, _, err = conn.ReadMessage()
			}
		}()
	}
	phone.waitUntil(`[...document.querySelectorAll(".pointer")].filter(a => a.offsetLeft === 390).length === 2`)
	phone.tapScreen(300, 600)
	phone.waitUntil(buildPointersCondition("You 300 600", "Visitor 2 390 360", "Visitor 3 390 720", "Visitor 4 0 720"))
	phone.waitUntil(`[...document.querySelectorAll(".pointer span")].map(label => label.getBoundingClientRect())
		.every(box => box.left >= 0 && box.top >= 0 && box.right <= 390 && box.bottom <= 720)`)
	assert.Equal(t, "[390,1]", phone.evaluateScript("[innerWidth, visualViewport.scale]"))
	phone.waitForText("Tap or drag")
	phone.saveScreenshot("rooms-phone.png")
	phone.enableDarkMode()
	phone.waitUntil(`getComputedStyle(document.body).backgroundColor === "rgb(20, 23, 31)"`)
	phone.saveScreenshot("rooms-phone-dark.png")
}

func TestRoomsPageReportsUnresponsiveNetworkAndReconnects(t *testing.T) {
	b := startBrowser(t)
	_, url := startRooms(t, "examples/rooms")
	observer := b.openWindow(url)
	observer.waitForText("You are alone")
	proxy := startLossyProxy(t, strings.Trim(strings.TrimPrefix(url, "http:"), "/"))
	visitor := b.openWindow("http://" + proxy.Addr().String())
	visitor.waitForText("2 visitors")
	visitor.movePointer(150, 180)

	proxy.isDropping.Store(true)
	visitor.waitForText("connection was lost")
	visitor.saveScreenshot("rooms-offline.png")
	observer.waitForText("You are alone")
	proxy.isDropping.Store(false)
	visitor.waitForText("2 visitors")
	visitor.waitUntil(buildPointersCondition("Visitor 1 377 206", "You 150 180"))
}

// A lossyProxy forwards TCP connections. Once a direction has received data or EOF while isDropping is set, it
// forwards nothing more, not even the EOF.
type lossyProxy struct {
	net.Listener
	isDropping atomic.Bool
}

func startLossyProxy(t *testing.T, targetAddr string) *lossyProxy {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	p := &lossyProxy{Listener: l}
	go func() {
		for {
			client, err := l.Accept()
			if err != nil {
				return
			}
			context.AfterFunc(t.Context(), func() { client.Close() })
			if server, err := net.Dial("tcp", targetAddr); err == nil {
				context.AfterFunc(t.Context(), func() { server.Close() })
				go p.forwardBytes(client, server)
				go p.forwardBytes(server, client)
			}
		}
	}()
	return p
}

func (p *lossyProxy) forwardBytes(destination, source net.Conn) {
	buffer := make([]byte, 4<<10)
	for {
		n, err := source.Read(buffer)
		switch {
		case p.isDropping.Load():
			io.Copy(io.Discard, source)
			return
		case err != nil:
			destination.Close()
			return
		}
		destination.Write(buffer[:n])
	}
}

// buildPointersCondition returns a JavaScript condition that the page shows exactly pointers, each as "label x y" in pixels.
func buildPointersCondition(pointers ...string) string {
	return fmt.Sprintf(`[...document.querySelectorAll(".pointer")].map(a => [a.textContent, a.offsetLeft, a.offsetTop].join(" ")).join() === %q`,
		strings.Join(pointers, ","))
}
