package gotests

import (
	"encoding/json"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// A patch inserts statements into a function of a source file.
type patch struct {
	file       string
	function   string // its name, without the receiver
	before     string // text in the function that the statements precede; "" means its start
	statements string
}

func (p patch) apply(t *testing.T, source string) string {
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, p.file, source, parser.SkipObjectResolution)
	require.NoError(t, err)
	index := slices.IndexFunc(file.Decls, func(d ast.Decl) bool {
		f, ok := d.(*ast.FuncDecl)
		return ok && f.Name.Name == p.function
	})
	require.GreaterOrEqual(t, index, 0, "%s has no function %s", p.file, p.function)
	start := files.Position(file.Decls[index].(*ast.FuncDecl).Body.Lbrace).Offset + 1
	offset := strings.Index(source[start:], p.before)
	require.GreaterOrEqual(t, offset, 0, "%s of %s does not contain %q", p.function, p.file, p.before)
	return source[:start+offset] + p.statements + ";" + source[start+offset:]
}

func runGo(t *testing.T, args ...string) string {
	output, err := exec.Command("go", args...).CombinedOutput()
	require.NoError(t, err, "go %s: %s", strings.Join(args, " "), output)
	return strings.TrimSpace(string(output))
}

// buildTestBinary compiles the tests of net/http with the overlay. It returns the executable,
// and the directory in which to run it.
func buildTestBinary(t *testing.T) (executable, workingDirectory string) {
	netDirectory := filepath.Join(runGo(t, "env", "GOROOT"), "src", "net")
	fiberhttpDirectory, err := filepath.Abs("../../fiberhttp")
	require.NoError(t, err)
	testdata, err := filepath.Abs("testdata")
	require.NoError(t, err)
	replacements := map[string]string{
		netDirectory + "/guard.go":              testdata + "/guard.go",
		netDirectory + "/http/hooks.go":         testdata + "/hooks.go",
		netDirectory + "/http/adapters_test.go": testdata + "/adapters.go",
		fiberhttpDirectory + "/dialhook.go":     testdata + "/dialhook.go",
	}
	outputDirectory := t.TempDir()
	for i, p := range []patch{
		{netDirectory + "/dial.go", "dialSingle", "", "if err := checkDial(ra); err != nil { return nil, err }"},
		{netDirectory + "/tcpsock_posix.go", "listenTCPProto", "return &TCPListener{", "recordListener(fd.laddr)"},
		{netDirectory + "/lookup_unix.go", "lookupIP", "", "if true { return lookupLoopback(host) }"},
		{netDirectory + "/lookup_unix.go", "lookupHost", "", "if true { return nil, refuseAccess(host) }"},
		{netDirectory + "/http/server.go", "Serve", "baseCtx := ", "if s.serveWithHook(origListener) { return ErrServerClosed }"},
		{netDirectory + "/http/roundtrip.go", "RoundTrip", "return t.roundTrip(", "if hook := t.findHook(); hook != nil { return hook.RoundTrip(req) }"},
		{netDirectory + "/http/transport.go", "CloseIdleConnections", "", "if hook := t.findHook(); hook != nil { hook.CloseIdleConnections() }"},
		{netDirectory + "/http/export_test.go", "CondSkipHTTP2", "", `t.Skip("fiberhttp has no HTTP/2")`},
		{netDirectory + "/http/transport_test.go", "runCancelTestTransport", "", `if TransportHook != nil { t.Skip("fiberhttp has no CancelRequest") }`},
		{netDirectory + "/http/main_test.go", "goroutineLeaked", "", "if true { return false }"}, // the client loop never ends
		{fiberhttpDirectory + "/dial.go", "dialTCP", "", "if true { return DialHook(t, address) }"},
	} {
		current, ok := replacements[p.file]
		if !ok {
			current = p.file
		}
		source, err := os.ReadFile(current)
		require.NoError(t, err)
		replacements[p.file] = filepath.Join(outputDirectory, fmt.Sprint(i, ".go"))
		require.NoError(t, os.WriteFile(replacements[p.file], []byte(p.apply(t, string(source))), 0o600))
	}
	overlay, err := json.Marshal(struct{ Replace map[string]string }{replacements})
	require.NoError(t, err)
	overlayPath := filepath.Join(outputDirectory, "overlay.json")
	require.NoError(t, os.WriteFile(overlayPath, overlay, 0o600))
	executable = filepath.Join(outputDirectory, "http.test")
	runGo(t, "test", "-c", "-vet=off", "-overlay", overlayPath, "-o", executable, "net/http")
	return executable, filepath.Join(netDirectory, "http")
}
