// Package fiberhttp serves and makes HTTP/1.1 requests in fibers.
//
// [Serve] runs an ordinary [http.Handler] in a fiber, so that it uses the loop's state with no
// lock and waits as any fiber does. The request's context is the fiber's Context.Ctx. When the
// client disconnects, that context is cancelled and the handler's waits fail. Its writes do
// not, since the client may only have half-closed.
//
// A handler must not block the loop, and its ResponseWriter and its request's Body work only
// on the loop. [Blocking] runs any other handler on a goroutine. [Upgrade] transfers a
// connection to another protocol.
//
// A [Transport] lets an [http.Client] make requests in a fiber.
package fiberhttp
