// Package fiberws is WebSocket (RFC 6455) on fibers, as a server and as a client.
//
// A server calls [Accept] in a handler of package fiberhttp, and a client calls [Dial].
// Messages arrive through [Handler.Message], which uses a fiber only while a message is being
// handled, or through [Conn.Read]. Any number of fibers and callbacks may send concurrently,
// and the output of one turn of the loop is sent in one write.
//
// By default only pages of the same origin may connect, a message is limited to 16 MiB, pings
// detect an unresponsive peer within a minute, and a server that shuts down sends
// CloseGoingAway. Compression (permessage-deflate, RFC 7692) is off unless
// [Handler.Compression] or [WithCompression] enables it.
//
// Every method of a Conn except WhileConnected may be called from any goroutine. On the loop
// it runs immediately, and other goroutines forward the call to the loop, as in package
// fibernet. Only methods whose comments say "Can wait" let other fibers run.
package fiberws
