// Package blocking identifies the functions outside the user's module that block their goroutine.
// It has a table for the standard library, and summarizes other modules from their source.
package blocking

import (
	"go/types"
	"regexp"
	"strings"
)

// A Cause is the analysis fact for a function that blocks.
type Cause struct {
	Chain  []string // the calls from the function, exclusive, to the operation that blocks
	Advice string
}

// AFact implements analysis.Fact.
func (*Cause) AFact() {}

// The replacements for blocking operations.
const (
	AdviceOffload = "call it inside bartender.Offload"
	AdviceSleep   = "use Context.Sleep"
	AdviceSend    = "use bartender.Send, or a bartender.Chan"
	AdviceReceive = "use bartender.Recv, or a bartender.Chan"
	AdviceSelect  = "use Context.Select with bartender.Chan, add a default case, or call it inside bartender.Offload"
	AdviceDone    = "use bartender.Recv, or Context.Park, which returns when the fiber is cancelled"
	AdviceNetwork = "use package fibernet, or call it inside bartender.Offload"
	AdviceClient  = "use an http.Client with a fiberhttp.Transport, or call it inside bartender.Offload"
	AdviceHandler = "wrap the handler in fiberhttp.Blocking"
)

// standardCalls matches the types.Func.FullName of the standard functions that block. Their
// source is not summarized, because it has channel operations on paths that only initialize.
var standardCalls = []struct {
	pattern *regexp.Regexp
	advice  string
}{
	{compileName(`time\.Sleep`), AdviceSleep},
	{compileName(`\(\*sync\.WaitGroup\)\.Wait`), "use Context.Group"},
	{compileName(`\(\*sync\.Cond\)\.Wait`), "use bartender.Cond"},
	{compileName(`\(\*os\.File\)\.Sync`), "use package fiberfs, or call it inside bartender.Offload"},
	{compileName(`\(\*os/exec\.Cmd\)\.(Run|Wait|Output|CombinedOutput)|\(\*os\.Process\)\.Wait`), AdviceOffload},
	{compileName(`\(\*database/sql\.(DB|Conn|Tx|Stmt)\)\.((Begin|Exec|Ping|Prepare|Query)\w*|Conn|Commit|Rollback)`), AdviceOffload},
	{compileName(`(net\.|\(\*net\.Resolver\)\.)Lookup(Addr|CNAME|Host|IP|IPAddr|NetIP|MX|NS|SRV|TXT)`), AdviceOffload},
	{compileName(`net\.Dial(Timeout|TCP|Unix)?|crypto/tls\.Dial\w*|\(\*(net|crypto/tls)\.Dialer\)\.Dial\w*`), AdviceNetwork},
	{compileName(`\(\*net\.\w+Listener\)\.Accept\w*|\(\*net\.(conn|\w+Conn)\)\.(Read\w*|Write)`), AdviceNetwork},
	{compileName(`net/smtp\.(Dial|SendMail)|net/rpc\.Dial\w*|\(\*net/rpc\.Client\)\.Call`), AdviceOffload},
	{compileName(`net/http\.(Get|Head|Post|PostForm)|\(\*net/http\.Transport\)\.RoundTrip`), AdviceClient},
	{compileName(`(net/http\.|\(\*net/http\.Server\)\.)(ListenAndServe|Serve)(TLS)?`), "use fiberhttp.Serve, or call it on a goroutine"},
	{compileName(`\(\*net/http\.Server\)\.Shutdown`), AdviceOffload},
}

// redisClients matches the go-redis types whose methods with a context.Context make a round trip.
// They reach the network through function fields, which Summarize does not follow.
var redisClients = compileName(`\*?github\.com/(redis/go-redis|go-redis/redis)/v\d+\.(Client|ClusterClient|Ring|Conn|Tx|UniversalClient|PubSub)`)

// redisPipelines matches the go-redis types that queue commands until Exec.
var redisPipelines = compileName(`\*?github\.com/(redis/go-redis|go-redis/redis)/v\d+\.Pipeliner?`)

func compileName(pattern string) *regexp.Regexp { return regexp.MustCompile("^(?:" + pattern + ")$") }

// FindKnownCause returns the Cause for a function that is known to block, or nil. receiver is the
// type of the operand that a method is selected from, before any promotion, or nil.
func FindKnownCause(function *types.Func, receiver types.Type) *Cause {
	if function.Pkg() == nil {
		return nil
	}
	path := function.Pkg().Path()
	if receiver != nil && strings.Contains(path, "go-redis") {
		name, parameters := types.Unalias(receiver).String(), function.Signature().Params()
		takesContext := parameters.Len() > 0 && parameters.At(0).Type().String() == "context.Context"
		if takesContext && (redisClients.MatchString(name) || redisPipelines.MatchString(name) && function.Name() == "Exec") {
			return &Cause{Advice: AdviceOffload}
		}
	}
	if strings.Contains(path, ".") {
		return nil
	}
	name := function.FullName()
	for _, call := range standardCalls {
		if call.pattern.MatchString(name) {
			return &Cause{Advice: call.advice}
		}
	}
	return nil
}

// FormatName returns the name of function for a message, such as "sql.DB.Query". receiver is
// as for FindKnownCause.
func FormatName(function *types.Func, receiver types.Type) string {
	if declared := function.Signature().Recv(); receiver == nil && declared != nil {
		receiver = declared.Type()
	}
	if pointer, ok := types.Unalias(receiver).(*types.Pointer); ok {
		receiver = pointer.Elem()
	}
	if named, ok := types.Unalias(receiver).(*types.Named); ok && named.Obj().Pkg() != nil {
		return named.Obj().Pkg().Name() + "." + named.Obj().Name() + "." + function.Name()
	}
	if function.Pkg() == nil {
		return function.Name()
	}
	return function.Pkg().Name() + "." + function.Name()
}
