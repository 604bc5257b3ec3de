package main

// prefetchWindow is the number of bytes of pipelined input that prefetch scans.
const prefetchWindow = 16 << 10

// A prefetcher loads the entries that a pipeline will use into the CPU cache. A large store
// spends most of its time on cache misses, and in a tight loop those overlap. It never yields,
// so all clients can share one.
type prefetcher struct {
	parser   parser
	keys     [][]byte
	entries  []*entry
	loadSink byte // keeps the compiler from eliminating the loads of the values
}

// prefetch treats the first argument of each command in input as a key, and loads its entry. It
// does not modify entries.
func (p *prefetcher) prefetch(entries map[string]*entry, input []byte) {
	input = input[:min(len(input), prefetchWindow)]
	p.parser.validatedBytes = 0 // discard any partial command from the previous input
	for {
		args, n, _ := p.parser.parseCommand(input) // the client's own parser will report an error
		if n == 0 {
			break
		}
		input = input[n:]
		if len(args) > 1 {
			p.keys = append(p.keys, args[1])
		}
	}
	for _, key := range p.keys {
		p.entries = append(p.entries, entries[string(key)])
	}
	for _, e := range p.entries {
		if e != nil && len(e.value) > 0 {
			p.loadSink += e.value[0]
		}
	}
	p.parser.releaseInput()
	clear(p.keys)
	clear(p.entries)
	p.keys, p.entries = p.keys[:0], p.entries[:0]
}
