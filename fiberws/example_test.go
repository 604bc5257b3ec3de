package fiberws_test

import (
	"context"
	"fmt"
	"log"
	"net/http"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/fiberws"
)

// A server replies to each message, and a client on the same loop connects to it.
func Example() {
	err := bartender.Run(context.Background(), func(c *bartender.Context) error {
		l, err := fibernet.Listen(c, "tcp", "127.0.0.1:0")
		if err != nil {
			return err
		}
		greeter := fiberws.Handler{Message: func(conn *fiberws.Conn, _ fiberws.Type, name []byte) error {
			return conn.Send(fiberws.Text, fmt.Appendf(nil, "hello, %s", name))
		}}
		c.Go(func() {
			fiberhttp.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				fiberws.Accept(w, r, greeter)
			}))
		})

		conn, err := fiberws.Dial(c, "ws://"+l.Addr().String())
		if err != nil {
			return err
		}
		defer conn.Close(fiberws.CloseNormal, "")
		if err := conn.Send(fiberws.Text, []byte("Ann")); err != nil {
			return err
		}
		t, answer, err := conn.Read()
		fmt.Printf("%v: %s\n", t, answer)
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
	// Output: text: hello, Ann
}
