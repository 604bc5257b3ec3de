package main

import (
	"context"

	"example.com/corpus/split/api"
	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
)

func main() {
	bartender.Run(context.Background(), func(c *bartender.Context) error {
		l, _ := fibernet.Listen(c, "tcp", ":0")
		return fiberhttp.Serve(l, api.NewHandler(c))
	})
}
