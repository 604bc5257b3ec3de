// Package gotests runs the HTTP/1 tests of the installed net/http against fiberhttp.
//
// It compiles those tests with an overlay that redirects Server.Serve (in TestServer) or
// Transport.RoundTrip (in TestClient) to fiberhttp, and runs each in its own process. Handlers
// run under fiberhttp.Blocking, and in TestServerOnLoop on the loop. A test that never reaches fiberhttp is skipped, and so are
// HTTP/2 modes and testing/synctest bubbles.
//
// testdata/server.txt and testdata/client.txt list the tests that are expected to fail,
// testdata/server-loop.txt those that also fail on the loop, and
// testdata/excluded.txt those that are never run. The flag -listed runs the expected failures and
// logs their output. Any other test that fails is repeated alone, because many depend on timing,
// and fails this package if no attempt passes.
//
// The overlay also makes package net refuse every DNS lookup, and every address but a loopback
// port on which the test has listened.
//
//	go test ./gotests -v -run 'TestServer/TestServerExpect'
package gotests
