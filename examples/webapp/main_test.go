package main

import (
	"context"
	"io"
	"net"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bartender/bartender/monitor"
)

func TestExceptionAndPanicRaiseAlarms(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	causes, result := make(chan string, 10), make(chan error)
	ctx, stop := context.WithCancel(t.Context())
	go func() {
		result <- serve(ctx, l, monitor.ActionFunc(func(_ context.Context, n monitor.Notice) error {
			if n.Check != "disk" {
				causes <- n.Cause
			}
			return nil
		}))
	}()
	getBody := func(path string) string {
		resp, err := http.Get("http://" + l.Addr().String() + path)
		if err != nil {
			return ""
		}
		defer resp.Body.Close()
		body, _ := io.ReadAll(resp.Body)
		return string(body)
	}

	assert.Regexp(t, `(?s)href="/monitor/".*href="/pay".*href="/boom"`, getBody("/"))
	getBody("/pay")
	assert.Equal(t, "the card gateway refused our key", <-causes)
	getBody("/boom")
	assert.Equal(t, "panic in /boom: boom", <-causes)
	assert.Contains(t, getBody("/monitor/"), "panic in /boom: boom")
	stop()
	assert.NoError(t, <-result)
}
