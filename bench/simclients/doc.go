// Package simclients tests that goroutine-based client libraries run in a sim.World, through
// fibernet.DialContext.
package simclients
