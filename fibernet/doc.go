// Package fibernet gives a [bartender.Context] sockets: TCP, Unix and TLS
// connections with framing and queued writes, listeners that serve and drain,
// and UDP.
//
// # Calls for every program
//
//   - Connect with [Dial] or [DialTLS], and listen with [Listen] or [ListenTLS].
//   - Serve with [Listener.Serve] or [Listener.ServeRequests], or on several cores
//     with [ServeCores]. Stop with [Listener.Shutdown].
//   - Read with [Conn.Read], or without copying with [Conn.ReadLine] and [Conn.ReadN].
//   - Write with [Conn.Write]. [Conn.Queue] batches small messages, and
//     [Conn.TryQueue] never waits. [Conn.Close] still sends what is queued.
//   - Set timeouts with [Conn.SetDeadline] and [Conn.SetIdleTimeout].
//   - For UDP, use [ListenPacket] or [DialPacket].
//
// # Calls for protocol authors
//
// Packages such as fiberhttp and fiberws are built on these. A program that only
// uses a protocol rarely needs them.
//
//   - Parsing in the input buffer: [Conn.Peek], [Conn.Buffered] and [Conn.Discard].
//   - Memory and flow control: [Conn.SetHeld], [Conn.IsCongested] and [Conn.Unsent].
//   - Broadcasting: [Hub.SubscribeEncoded], [Hub.PublishEncoded] and [Conn.PublishedBytes].
//   - Detecting a disconnect without reading: [Conn.WatchHangUp].
//   - Testing a pooled connection before reuse: [Conn.HasPendingInput].
//   - Taking part in a shutdown: [Conn.Draining] and [Conn.OnShutdown].
//   - Upgrading to TLS: [Conn.StartTLSServer] and [Conn.StartTLSClient].
//   - Transferring a socket: [Adopt], [Conn.Detach] and [Conn.SyscallConn].
//
// # Goroutines, waiting and errors
//
// Every method except [Conn.WhileConnected] and [Conn.WatchHangUp] may be called
// from any goroutine. On the loop it runs directly. From another goroutine it is
// forwarded to the loop, which is slower, but makes a [Conn] a valid [net.Conn] and
// a [Listener] a valid [net.Listener]. Forwarding could deadlock in a fiber of
// another Context or in an iter.Pull iterator, so those calls return
// [bartender.ErrWrongGoroutine]; use Context.CallOn or Context.Post there.
//
// A connection that another goroutine has read or written keeps the loop
// running until it is closed, and so does any open listener.
//
// A method whose comment says "Can wait" lets other fibers run, and fails with
// [bartender.ErrCanceled] in a cancelled fiber. In a callback it works if it
// need not wait. Between runs it waits for the next run. No other method waits.
//
// Errors are *[net.OpError]s, as in package net, except for [io.EOF],
// [io.ErrUnexpectedEOF] and [ErrFull]. Deadlines follow the Context's clock.
package fibernet
