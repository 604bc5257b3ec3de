package contract

import (
	"fmt"
	"go/types"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/tools/go/packages"
)

// An apiFunction is a function of the library in this checkout.
type apiFunction struct {
	object   *types.Func
	comment  string
	contract *Contract
}

// loadAPI returns the library's functions, by names such as "fibernet.Conn.Read".
func loadAPI(t *testing.T) map[string]apiFunction {
	config := &packages.Config{Mode: packages.LoadSyntax, Dir: "../../../.."}
	loaded, err := packages.Load(config, ".", "./fiber...", "./events", "./sim")
	if err != nil || packages.PrintErrors(loaded) > 0 {
		t.Fatalf("loading the library: %v", err)
	}
	functions, punctuation := map[string]apiFunction{}, regexp.MustCompile(`[(*)]|\[.*\]|[^(*]*/`)
	for _, pkg := range slices.DeleteFunc(loaded, func(pkg *packages.Package) bool { return !IsAPI(pkg.PkgPath) }) {
		comments := collectComments(pkg.Syntax, pkg.TypesInfo)
		for object, contract := range ParsePackage(pkg.Types, pkg.Syntax, pkg.TypesInfo) {
			name := punctuation.ReplaceAllString(object.FullName(), "")
			if !regexp.MustCompile(`\.[a-z]`).MatchString(name) { // a method of an unexported type
				functions[name] = apiFunction{object, comments[object], contract}
			}
		}
	}
	return functions
}

func formatContract(c *Contract) string {
	var words []string
	for word, isSet := range map[string]bool{"waits": c.CanWait, "fiber-only": c.NeedsFiber, "loop-only": c.IsLoopOnly,
		"drives": c.DrivesLoop, "view": c.ReturnsView, "reads": c.IsRead, "keeps": c.KeepsArguments, "retains": c.RetainsView} {
		if isSet {
			words = append(words, word)
		}
	}
	slices.Sort(words)
	for _, argument := range c.Arguments {
		word := fmt.Sprintf("%d:%s", argument.Index, []string{"", "fiber", "guarded", "callback", "goroutine"}[argument.Mode])
		if argument.IsInline {
			word += "+inline"
		}
		if argument.ViewParameter != NoView {
			word += "+view"
		}
		words = append(words, word)
	}
	return strings.Join(words, " ")
}

// TestCommentsGiveTheExpectedContracts fails if a comment is reworded so that its meaning is lost.
func TestCommentsGiveTheExpectedContracts(t *testing.T) {
	functions := loadAPI(t)
	for name, expected := range map[string]string{
		"bartender.Run":                   "keeps 1:fiber",
		"bartender.New":                   "drives",
		"bartender.NewChan":               "",
		"bartender.Offload":               "fiber-only loop-only waits 1:goroutine",
		"bartender.OffloadContext":        "fiber-only loop-only waits 2:goroutine",
		"bartender.StartTask":             "keeps loop-only 1:goroutine",
		"bartender.Send":                  "fiber-only keeps loop-only waits",
		"bartender.Chan.TrySend":          "keeps loop-only",
		"bartender.Context.Run":           "drives",
		"bartender.Context.Step":          "drives",
		"bartender.Context.Close":         "",
		"bartender.Context.Stop":          "",
		"bartender.Context.Sleep":         "fiber-only loop-only waits",
		"bartender.Context.Write":         "loop-only waits",
		"bartender.Context.Checkpoint":    "loop-only waits",
		"bartender.FD.Checkpoint":         "loop-only waits",
		"bartender.Context.Go":            "keeps loop-only 1:fiber",
		"bartender.Context.GoPriority":    "keeps loop-only 2:fiber",
		"bartender.Context.After":         "keeps loop-only 2:callback",
		"bartender.Context.Watch":         "keeps loop-only 3:callback",
		"bartender.Context.Post":          "keeps 1:callback",
		"bartender.Context.Do":            "1:callback",
		"bartender.Context.Call":          "2:fiber",
		"bartender.Context.Timeout":       "fiber-only loop-only 2:fiber+inline",
		"bartender.Context.Group":         "fiber-only loop-only waits 1:fiber+inline",
		"bartender.Semaphore.Do":          "fiber-only loop-only waits 1:guarded+inline",
		"bartender.Waker.Wake":            "loop-only",
		"bartender.PanicError.Error":      "",
		"fibernet.ServeCores":             "keeps 4:fiber",
		"events.Queue.Emit":               "keeps",
		"fibernet.Conn.RetainView":        "retains",
		"fibernet.Conn.Write":             "waits",
		"fibernet.Conn.TryQueue":          "",
		"fibernet.Conn.Read":              "reads waits",
		"fibernet.Conn.ReadN":             "reads view waits",
		"fibernet.Conn.ReadLine":          "reads view waits",
		"fibernet.Conn.Peek":              "reads view waits",
		"fibernet.Conn.AwaitRequest":      "reads waits",
		"fibernet.Conn.WhileConnected":    "fiber-only loop-only waits 1:fiber+inline",
		"fibernet.Conn.WatchHangUp":       "keeps loop-only 1:callback",
		"fibernet.Listener.ServeRequests": "waits 1:fiber 1:fiber 1:fiber 1:callback",
		"fiberhttp.Serve":                 "waits 1:fiber",
		"fiberhttp.Server.Serve":          "waits 0:fiber",
		"fiberhttp.Blocking":              "keeps 0:goroutine",
		"fiberws.Accept":                  "waits 2:fiber 2:fiber+view 2:fiber",
		"fiberws.Conn.Read":               "reads view waits",
		"fiberfs.File.Sync":               "fiber-only loop-only waits",
		"fiberfs.File.Queue":              "waits",
	} {
		if function, ok := functions[name]; !ok {
			t.Errorf("%s does not exist", name)
		} else if actual := formatContract(function.contract); actual != expected {
			t.Errorf("%s: the contract is %q, expected %q", name, actual, expected)
		}
	}
}

// TestEveryCommentIsUnderstood applies to functions that are added to the library.
func TestEveryCommentIsUnderstood(t *testing.T) {
	// The function arguments of these run on the caller's goroutine, or on any.
	unclassified := []string{"bartender.Fiber.SetNameFunc", "fibernet.Hub.PublishEncoded", "fiberws.WithProxy", "sim.Run", "sim.Explore"}
	functions := loadAPI(t)
	for _, name := range slices.Sorted(maps.Keys(functions)) {
		function := functions[name]
		if strings.Contains(function.comment, "Can wait") != function.contract.CanWait {
			t.Errorf("%s: expected the sentence \"Can wait.\"", name)
		}
		returnsBytes := findByteSlice(function.object.Signature().Results()) != NoView
		if returnsBytes && regexp.MustCompile(`\bview\b|valid until`).MatchString(function.comment) && !function.contract.ReturnsView {
			t.Errorf("%s: the comment mentions a view, but does not match %q", name, viewPhrase)
		}
		for index, parameter := range ListParameters(function.object.Signature()) {
			isClassified := slices.ContainsFunc(function.contract.Arguments, func(a Argument) bool { return a.Index == index })
			if isRunnable(parameter.Type()) && !isClassified && !slices.Contains(unclassified, name) {
				t.Errorf("%s: the comment does not say where %s runs; expected a match for %q", name, parameter.Name(), modePhrase)
			}
		}
	}
}
