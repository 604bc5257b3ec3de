//go:build linux

package load

import "time"

// MixedKV describes Writers clients of a Redis-protocol server that each send one SET at a time, and others that send
// ReadRate GET commands a second in total. Result.Count is that of SET, and Result.Latencies are those of GET, from
// when each was due.
type MixedKV struct{ Writers, ReadRate, KeyCount int }

// mixedKVReaders is the number of connections for GET. They follow those of the writers.
const mixedKVReaders = 32

type mixedKVClients struct {
	MixedKV
	*kvClients
}

// Dial connects the clients to addr, and stores every key.
func (k MixedKV) Dial(addr string) (Generator, error) {
	g, err := KV{Conns: k.Writers + mixedKVReaders, Pipeline: 1, KeyCount: k.KeyCount}.Dial(addr)
	if err != nil {
		return nil, err
	}
	return mixedKVClients{k, g.(*kvClients)}, nil
}

func (g mixedKVClients) sendCommand(id int, startTime time.Duration) error {
	g.conns[id].isSet = id >= g.Writers // sendPipeline inverts it
	return g.sendPipeline(id, startTime)
}

func (g mixedKVClients) Run(d time.Duration) (Result, error) {
	start := g.beginRun()
	end, setCount, activeCount := start+d, 0, g.Writers
	var idleReaders []int
	for id := range g.conns {
		if id >= g.Writers {
			idleReaders = append(idleReaders, id)
		} else if err := g.sendCommand(id, start); err != nil {
			return Result{}, err
		}
	}
	handleEvent := func(id int, _ uint32) error {
		if isComplete, err := g.receiveReplies(id); !isComplete {
			return err
		}
		now := g.now()
		if id >= g.Writers {
			g.latencies, idleReaders = append(g.latencies, now-g.conns[id].startTime), append(idleReaders, id)
		} else if setCount++; now < end {
			return g.sendCommand(id, now)
		}
		activeCount--
		return nil
	}
	for due := g.now(); activeCount > 0; {
		for ; (due < end || len(g.latencies) == 0) && due <= g.now() && len(idleReaders) > 0; due += time.Second / time.Duration(g.ReadRate) {
			if err := g.sendCommand(idleReaders[0], due); err != nil {
				return Result{}, err
			}
			idleReaders, activeCount = idleReaders[1:], activeCount+1
		}
		if err := g.poll(handleEvent); err != nil {
			return Result{}, err
		}
	}
	return g.buildResult(setCount, start), nil
}
