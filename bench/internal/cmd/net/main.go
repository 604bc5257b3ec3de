// Net holds the measured servers that are written with the standard library alone.
package main

import (
	"bufio"
	"crypto/tls"
	"net"

	"github.com/bartender/bartender/bench/internal/child"
)

func main() {
	echo := func(conn net.Conn) { child.Echo(conn) }
	child.Main(map[string]func() error{
		"echo":              serve(echo),
		"lines":             serve(echoLines),
		"proxy":             serve(proxy),
		"udp":               serveUDP,
		"broadcast":         serve(new(room).joinWithChannel),
		"broadcast-buffers": serve(new(room).joinWithBuffer),
		"tls": func() error {
			config := child.TLSConfig()
			return serve(func(conn net.Conn) { echo(tls.Server(conn, config)) })()
		},
	})
}

func serve(handler func(net.Conn)) func() error {
	return func() error {
		ln, err := net.Listen("tcp", child.Addr)
		child.Check(err)
		child.Listening(ln.Addr().String())
		for {
			conn, err := ln.Accept()
			child.Check(err)
			go func() {
				defer conn.Close()
				handler(conn)
			}()
		}
	}
}

func echoLines(conn net.Conn) {
	r := bufio.NewReader(conn)
	child.EchoLines(conn, func() ([]byte, error) { return r.ReadSlice('\n') })
}

// proxy copies between two *net.TCPConn, which the standard library does with splice.
func proxy(client net.Conn) {
	backend, err := net.Dial("tcp", *child.To)
	child.Check(err)
	defer backend.Close()
	a, b := client.(*net.TCPConn), backend.(*net.TCPConn)
	done := make(chan struct{})
	go func() {
		child.Forward(a, b)
		close(done)
	}()
	child.Forward(b, a)
	<-done
}

func serveUDP() error {
	conn, err := net.ListenPacket("udp", child.Addr)
	child.Check(err)
	socket := conn.(*net.UDPConn)
	return child.EchoPackets(conn.LocalAddr(), socket.ReadFromUDPAddrPort, socket.WriteToUDPAddrPort)
}
