package fiberhttp

import "github.com/bartender/bartender/fibernet"

// watchDisconnect starts to watch for a hang-up, if isDoneWithBody. Before that, EOF may only
// mean that the client has sent the whole body.
func (x *exchange) watchDisconnect() {
	if x.stopHangUpWatch != nil || x.state != stateHandling || !x.isDoneWithBody() {
		return
	}
	if !x.body.isComplete() {
		x.raisedReadAhead = true
		x.conn.SetReadAhead(maxDrainBytes + fibernet.DefaultReadAhead) // EOF follows the unread body
	}
	x.stopHangUpWatch = x.conn.WatchHangUp(x.handleDisconnect)
}

// isDoneWithBody reports whether the handler has read the body, or appears to ignore one
// shorter than maxDrainBytes. net/http drains such a body, and so detects a disconnect.
func (x *exchange) isDoneWithBody() bool {
	if x.body.isComplete() {
		return true
	}
	ignored := x.bodyClosed || x.headerCommitted && !x.fullDuplex
	return ignored && !x.body.readInProgress && x.body.remainingBytes < maxDrainBytes
}

func (x *exchange) unwatchDisconnect() {
	if x.stopHangUpWatch != nil {
		x.stopHangUpWatch()
		x.stopHangUpWatch = nil
	}
	if x.raisedReadAhead {
		x.raisedReadAhead = false
		x.conn.SetReadAhead(fibernet.DefaultReadAhead)
	}
}

func (x *exchange) handleDisconnect(error) {
	if x.state == stateHandling {
		x.clientDisconnected = true
		x.scope.Cancel()
	}
}
