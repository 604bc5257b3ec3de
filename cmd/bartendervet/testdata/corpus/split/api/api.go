package api

import (
	"net/http"

	"example.com/corpus/split/store"
	"github.com/bartender/bartender"
)

type saver interface{ Save() }

func NewHandler(c *bartender.Context) http.Handler {
	s := &store.Store{}
	mux := http.NewServeMux()
	mux.HandleFunc("/save", func(http.ResponseWriter, *http.Request) {
		saver(s).Save() // expected: store.Store.Save → sql.DB.Exec blocks
	})
	mux.HandleFunc("/update", func(http.ResponseWriter, *http.Request) { s.Update(func() { c.Yield() }) })
	c.Go(func() { s.Save() }) // expected: sql.DB.Exec blocks
	return mux
}
