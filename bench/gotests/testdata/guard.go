// The overlay adds this file to package net.

package net

import (
	"errors"
	"sync"
)

// listenerPorts contains each TCP port on which this process has listened.
var listenerPorts sync.Map

func recordListener(address Addr) { listenerPorts.Store(address.(*TCPAddr).Port, true) }

func checkDial(address Addr) error {
	if tcp, ok := address.(*TCPAddr); ok && tcp.IP.IsLoopback() {
		if _, ok := listenerPorts.Load(tcp.Port); ok {
			return nil
		}
	}
	return refuseAccess(address.String())
}

func lookupLoopback(host string) ([]IPAddr, error) {
	if host != "localhost" {
		return nil, refuseAccess(host)
	}
	return []IPAddr{{IP: IPv4(127, 0, 0, 1)}}, nil
}

func refuseAccess(target string) error {
	message := "overlay: refused network access to " + target
	println(message)
	return errors.New(message)
}
