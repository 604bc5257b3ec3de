package probe_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"

	"github.com/bartender/bartender/monitor/probe"
)

func ExampleHTTP() {
	shop := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "starting") }))
	defer shop.Close()

	result := probe.HTTP{URL: shop.URL, Status: 200, Contains: "ready"}.Check(context.Background())
	fmt.Println(result.Level, "-", result.Cause)
	// Output: critical - the body does not contain "ready"
}
