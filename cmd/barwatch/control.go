package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/bartender/bartender/monitor"
)

// Operator commands are sent as JSON over HTTP, on the Unix socket STATE.d/sock.

type controlRequest struct {
	Query   monitor.Query
	History monitor.HistoryQuery
	Name    string
	For     time.Duration
	Note    monitor.Note
}

func controlDirectory(statePath string) string { return statePath + ".d" }
func controlSocketPath(statePath string) string {
	return filepath.Join(controlDirectory(statePath), "sock")
}

// listenControl listens on the control socket. The socket is created in a new directory with
// mode 0700, so that another user can never connect.
func listenControl(statePath string) (net.Listener, error) {
	dir, path := controlDirectory(statePath), controlSocketPath(statePath)
	if conn, err := net.Dial("unix", path); err == nil { // Two monitors can start while the lock file cannot be created.
		conn.Close()
		return nil, monitor.ErrLocked
	}
	if info, err := os.Lstat(dir); err == nil && info.IsDir() {
		os.Remove(path)
		os.Remove(dir)
	}
	if err := os.Mkdir(dir, 0o700); err != nil {
		return nil, err
	}
	l, err := net.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

func newControlHandler(m *monitor.Monitor) http.Handler {
	mux := http.NewServeMux()
	registerCommand(mux, "status", func(ctx context.Context, r controlRequest) (monitor.Status, error) { return m.Status(ctx, r.Query) })
	registerCommand(mux, "history", func(ctx context.Context, r controlRequest) (monitor.History, error) { return m.History(ctx, r.History) })
	registerCommand(mux, "recheck", func(ctx context.Context, r controlRequest) (monitor.CheckStatus, error) {
		return m.Recheck(ctx, r.Name)
	})
	registerCommand(mux, "ack", func(ctx context.Context, r controlRequest) (int, error) { return m.Ack(ctx, r.Name, r.Note) })
	registerCommand(mux, "silence", func(ctx context.Context, r controlRequest) (int, error) { return m.Silence(ctx, r.Name, r.For, r.Note) })
	return mux
}

func registerCommand[T any](mux *http.ServeMux, command string, handler func(context.Context, controlRequest) (T, error)) {
	mux.HandleFunc("POST /"+command, func(w http.ResponseWriter, r *http.Request) {
		var req controlRequest
		var reply T
		err := json.NewDecoder(http.MaxBytesReader(w, r.Body, 1<<20)).Decode(&req)
		if err == nil {
			reply, err = handler(r.Context(), req)
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		json.NewEncoder(w).Encode(reply)
	})
}

var errNotRunning = errors.New("not running")

// sendControlRequest sends command to the barwatch process that uses file. A timeout of 0 means no timeout.
func sendControlRequest[T any](file configSource, command string, req controlRequest, timeout time.Duration) (reply T, err error) {
	statePath, err := file.readStatePath()
	if err != nil {
		return reply, err
	}
	conn, err := net.Dial("unix", controlSocketPath(statePath))
	if errors.Is(err, syscall.ENOENT) || errors.Is(err, syscall.ECONNREFUSED) {
		path, _ := filepath.Abs(statePath)
		return reply, fmt.Errorf("%w with the state file %s, or unable to create its control socket there", errNotRunning, path)
	} else if err != nil {
		return reply, err
	}
	defer conn.Close()
	client := http.Client{Timeout: timeout, Transport: &http.Transport{
		DialContext: func(context.Context, string, string) (net.Conn, error) { return conn, nil },
	}}
	body, _ := json.Marshal(req) // Marshal cannot fail for a controlRequest.
	resp, err := client.Post("http://barwatch/"+command, "application/json", bytes.NewReader(body))
	if err != nil {
		return reply, fmt.Errorf("no response on the control socket: %w", errors.Unwrap(err))
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		text, _ := io.ReadAll(resp.Body)
		return reply, errors.New(strings.TrimSpace(string(text)))
	}
	err = json.NewDecoder(resp.Body).Decode(&reply)
	return reply, err
}
