package flow

import (
	"regexp"
	"slices"
	"strings"

	"github.com/bartender/bartender/cmd/bartendervet/internal/blocking"
	"github.com/bartender/bartender/cmd/bartendervet/internal/contract"
	"github.com/bartender/bartender/cmd/bartendervet/internal/ir"
)

// A model specifies what a function outside the user's module does with its arguments.
type model uint8

const (
	modelNone      model = iota
	modelInline          // calls its function arguments before it returns
	modelGoroutine       // calls its function arguments on another goroutine
	modelWrap            // returns a reader or writer on top of its first argument
	modelLimitBody       // returns a reader on top of its second argument
	modelRead            // reads from its first argument
	modelWrite           // writes to its first argument
	modelCopy            // writes to its first argument and reads from its second
	modelRequest         // makes a request with the http.Client that is its receiver
	modelRows            // fetches from the sql.Rows that is its receiver
	modelSocket          // blocks if its receiver is from package net
)

var modelPatterns = map[model]*regexp.Regexp{
	modelInline:    regexp.MustCompile(`^(\(\*sync\.Once\)\.Do|\(\*sync\.Map\)\.Range|sort\.(Slice\w*|Search)|(slices|maps)\.\w+Func|path/filepath\.Walk\w*|io/fs\.WalkDir)$`),
	modelGoroutine: regexp.MustCompile(`^((time|context)\.AfterFunc|\(\*sync\.WaitGroup\)\.Go|\(\*golang\.org/x/sync/errgroup\.Group\)\.(Try)?Go)$`),
	modelWrap:      regexp.MustCompile(`^(bufio\.New(Reader|Writer|Scanner)\w*|encoding/(json|gob)\.New(En|De)coder|io\.LimitReader|crypto/tls\.(Client|Server))$`),
	modelLimitBody: regexp.MustCompile(`^net/http\.MaxBytesReader$`),
	modelRead:      regexp.MustCompile(`^(io\.Read(All|Full|AtLeast)|fmt\.Fscan\w*|encoding/binary\.Read|\(\*bufio\.Reader\)\.(Read\w*|Peek)|\(\*bufio\.Scanner\)\.Scan|\(\*encoding/\w+\.Decoder\)\.Decode|\(\*crypto/tls\.Conn\)\.(Read|Handshake\w*))$`),
	modelWrite:     regexp.MustCompile(`^(io\.WriteString|fmt\.Fprint\w*|encoding/binary\.Write|\(\*bufio\.Writer\)\.Flush|\(\*encoding/\w+\.Encoder\)\.Encode|\(\*crypto/tls\.Conn\)\.Write)$`),
	modelCopy:      regexp.MustCompile(`^io\.Copy\w*$`),
	modelRequest:   regexp.MustCompile(`^\(\*net/http\.Client\)\.(Do|Get|Head|Post|PostForm)$`),
	modelRows:      regexp.MustCompile(`^\(\*database/sql\.Rows\)\.Next$`),
	modelSocket:    regexp.MustCompile(`^\((net|io)\.\w+\)\.(Read|ReadFrom|Write|Accept)$`),
}

var (
	readMethod      = &ir.Callee{Name: "(io.Reader).Read", DisplayName: "net.Conn.Read", MethodName: "Read", IsAbstract: true}
	writeMethod     = &ir.Callee{Name: "(io.Writer).Write", DisplayName: "net.Conn.Write", MethodName: "Write", IsAbstract: true}
	roundTripMethod = &ir.Callee{Name: "(net/http.RoundTripper).RoundTrip", MethodName: "RoundTrip", IsAbstract: true}
	// socketOrigins matches the functions that return a socket of package net.
	socketOrigins = regexp.MustCompile(`^(net\.(Dial|Listen|Pipe)|crypto/tls\.(Dial|Listen)|\(\*(net|crypto/tls)\.\w+\)\.(Dial|Listen|Accept))`)
)

// findModel returns the model for the function called name.
func (p *program) findModel(name string) model {
	m, ok := p.models[name]
	if !ok {
		for candidate, pattern := range modelPatterns {
			if pattern.MatchString(name) {
				m = candidate
			}
		}
		p.models[name] = m
	}
	return m
}

// callExternal models a call of a function that is neither the user's nor Bartender's.
func (p *program) callExternal(v invocation, callee *ir.Callee, args tuple) tuple {
	if callee.Cause != nil {
		v.addBlockingEffect(callee.Cause.Advice, slices.Concat([]string{callee.DisplayName}, callee.Cause.Chain)...)
	}
	if results, ok := p.callRouter(v, callee, args); ok {
		return results
	}
	results := createOpaqueResults(v, callee)
	switch p.findModel(callee.Name) {
	case modelInline:
		p.callValues(v.deriveInline(), slices.Concat(args...), nil)
	case modelGoroutine:
		p.callValues(v.deriveSpawn(contract.Goroutine), slices.Concat(args...), nil)
	case modelLimitBody:
		return tuple{args.get(1)}
	case modelWrap:
		for _, wrapper := range results.get(0) {
			p.insert(&wrapper.content, args.get(0)...)
		}
	case modelRead:
		p.callStream(v, readMethod, args.get(0))
	case modelWrite:
		p.callStream(v, writeMethod, args.get(0))
	case modelCopy:
		p.callStream(v, writeMethod, args.get(0))
		p.callStream(v, readMethod, args.get(1))
	case modelRequest:
		p.callClient(v, callee, args.get(0))
	case modelRows:
		// A query on the loop has its own finding.
		if slices.ContainsFunc(args.get(0), func(rows *object) bool { return rows.kind == kindOpaque && rows.owner.mode == contract.Goroutine }) {
			v.addBlockingEffect(blocking.AdviceOffload, callee.DisplayName)
		}
	case modelSocket:
		return p.callSocket(v, callee, args.get(0), results)
	}
	return results
}

func (v invocation) addBlockingEffect(advice string, chain ...string) {
	v.addEffect(effect{chain: chain, advice: advice})
}

// callStream calls method on streams, or on what they wrap.
func (p *program) callStream(v invocation, method *ir.Callee, streams objectSet) {
	v.isImplicit = true
	for _, stream := range streams {
		p.callMethod(v, method, stream, nil)
	}
}

// callSocket models a method of an interface whose value another module has created.
func (p *program) callSocket(v invocation, callee *ir.Callee, receivers objectSet, results tuple) tuple {
	for _, receiver := range receivers {
		if receiver.kind == kindRequestBody {
			v.addEffect(effect{chain: []string{"http.Request.Body.Read"}, contract: contract.Contract{CanWait: true}})
		}
		if receiver.kind != kindOpaque {
			continue
		}
		if receiver.callee.Contract != nil && receiver.callee.MethodName == "Accept" {
			v.addEffect(effect{chain: []string{callee.DisplayName}, contract: contract.Contract{CanWait: true}})
		}
		p.callStream(v, callee, receiver.content)
		if socketOrigins.MatchString(receiver.callee.Name) {
			v.addBlockingEffect(blocking.AdviceNetwork, callee.DisplayName)
			return createOpaqueResults(v, receiver.callee) // an accepted connection has its listener's origin
		}
	}
	return results
}

// callClient models a request. It blocks if every one of clients has the transport of net/http.
func (p *program) callClient(v invocation, callee *ir.Callee, clients objectSet) {
	const transportField = 0 // of http.Client
	transports := p.load(p.selectField(clients, transportField))
	if transports == nil {
		transports = p.getGlobal(defaultTransport).content
	}
	if clients != nil && !slices.ContainsFunc(transports, func(transport *object) bool { return !isStandardTransport(transport) }) {
		v.addBlockingEffect(blocking.AdviceClient, callee.DisplayName)
	} else if len(transports) == 1 {
		p.callStream(v, roundTripMethod, transports)
	}
}

const (
	defaultClient    = "net/http.DefaultClient"
	defaultTransport = "net/http.DefaultTransport"
	defaultServeMux  = "net/http.DefaultServeMux"
	transportType    = "*net/http.Transport"
)

func isStandardTransport(o *object) bool {
	return o.kind == kindInterface && o.step.Name == transportType
}

// createInitialValue returns the value that the global variable called name has before the user's
// code runs. isUserVariable is whether that code declares it.
func createInitialValue(name string, isUserVariable bool) objectSet {
	switch {
	case name == defaultClient:
		return objectSet{{kind: kindVariable}}
	case name == defaultTransport:
		return objectSet{{kind: kindInterface, step: &ir.Step{Name: transportType}}}
	case name == defaultServeMux:
		return objectSet{{kind: kindRouter}}
	case !isUserVariable:
		return objectSet{{kind: kindUnknown}}
	}
	return nil
}

func (p *program) getGlobal(name string) *object {
	if p.globals[name] == nil {
		packagePath := name[:strings.LastIndexByte(name, '.')]
		p.globals[name] = &object{kind: kindVariable, content: createInitialValue(name, p.functions[packagePath+".init"] != nil)}
	}
	return p.globals[name]
}
