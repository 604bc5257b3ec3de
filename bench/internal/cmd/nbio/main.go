//go:build linux

// Nbio is the measured echo server that is written with nbio.
package main

import (
	"runtime"

	"github.com/lesismal/nbio"
	"github.com/lesismal/nbio/logging"

	"github.com/bartender/bartender/bench/internal/child"
)

func main() { child.Main(map[string]func() error{"echo": serve}) }

func serve() error {
	logging.SetLevel(logging.LevelError)
	engine := nbio.NewEngine(nbio.Config{Network: "tcp", Addrs: []string{child.Addr}, NPoller: runtime.GOMAXPROCS(0)})
	engine.OnData(func(conn *nbio.Conn, p []byte) { conn.Write(p) })
	child.Check(engine.Start())
	child.Listening(engine.Addrs[0])
	select {}
}
