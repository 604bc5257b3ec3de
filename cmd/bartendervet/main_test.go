package main

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/tools/go/analysis"
	"golang.org/x/tools/go/analysis/checker"
	"golang.org/x/tools/go/packages"

	"github.com/bartender/bartender/cmd/bartendervet/analyzer"
	"github.com/bartender/bartender/cmd/bartendervet/internal/contract"
)

// executable is the path of the command, which TestMain builds.
var executable string

func TestMain(m *testing.M) {
	directory, err := os.MkdirTemp("", "bartendervet")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(directory)
	executable = filepath.Join(directory, "bartendervet")
	// Without version control stamps, the cache of go vet stays valid across commits.
	if output, err := exec.Command("go", "build", "-buildvcs=false", "-o", executable).CombinedOutput(); err != nil {
		panic(string(output))
	}
	m.Run()
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func readFile(t *testing.T, path string) string {
	content, err := os.ReadFile(path)
	requireNoError(t, err)
	return string(content)
}

func runCommand(directory, name string, args ...string) (output string, err error) {
	command := exec.Command(name, args...)
	command.Dir = directory
	combined, err := command.CombinedOutput()
	return string(combined), err
}

func requireSuccess(t *testing.T, directory, name string, args ...string) {
	t.Helper()
	if output, err := runCommand(directory, name, args...); err != nil {
		t.Fatalf("%s %q: %v\n%s", name, args, err, output)
	}
}

// copyCorpus returns a temporary copy of the module testdata/corpus, which depends on this checkout.
func copyCorpus(t *testing.T) (directory string) {
	directory = t.TempDir()
	requireNoError(t, os.CopyFS(directory, os.DirFS("testdata/corpus")))
	root, err := filepath.Abs("../..")
	requireNoError(t, err)
	requireSuccess(t, directory, "go", "mod", "edit", "-replace", contract.ModulePath+"="+root)
	requireSuccess(t, directory, "go", "list", "-mod=mod", "-deps", "./...") // follows the root's requirements
	return directory
}

// compareFindings checks that output has one finding for each comment that begins with one of
// markers in the package directories, and nothing else. The rest of a comment is a regular expression.
func compareFindings(t *testing.T, directory, output string, markers string, packageDirectories ...string) {
	t.Helper()
	expected, comment := map[string]*regexp.Regexp{}, regexp.MustCompile(`// (?:`+markers+`): (.*)`)
	for _, packageDirectory := range packageDirectories {
		requireNoError(t, fs.WalkDir(os.DirFS(directory), packageDirectory, func(path string, _ fs.DirEntry, err error) error {
			if filepath.Ext(path) == ".go" {
				for i, line := range strings.Split(readFile(t, filepath.Join(directory, path)), "\n") {
					if match := comment.FindStringSubmatch(line); match != nil {
						expected[fmt.Sprintf("%s:%d", path, i+1)] = regexp.MustCompile(match[1])
					}
				}
			}
			return err
		}))
	}
	if len(expected) == 0 {
		t.Fatalf("no comment in %q matches %q", packageDirectories, markers)
	}
	finding := regexp.MustCompile(`^(\S+:\d+):\d+: (.*)`)
	for line := range strings.Lines(strings.ReplaceAll(output, directory+"/", "")) {
		match := finding.FindStringSubmatch(line)
		if match != nil && expected[match[1]] != nil && expected[match[1]].MatchString(match[2]) {
			delete(expected, match[1])
		} else {
			t.Errorf("unexpected output: %s", line)
		}
	}
	for position, pattern := range expected {
		t.Errorf("%s: expected a finding that matches %q", position, pattern)
	}
}

func TestCommandReportsTheCorpus(t *testing.T) {
	directory := copyCorpus(t)
	output, err := runCommand(directory, executable, "./...")
	if err == nil {
		t.Error("expected a non-zero exit status")
	}
	compareFindings(t, directory, output, "expected", ".")
}

func TestGoVetReportsTheCorpus(t *testing.T) {
	directory := copyCorpus(t)
	output, _ := runCommand(directory, "go", "vet", "-vettool="+executable, "./...")
	compareFindings(t, directory, output, "expected", ".")
}

func TestAnalyzerRunsInAnotherDriver(t *testing.T) {
	directory := copyCorpus(t)
	loaded, err := packages.Load(&packages.Config{Mode: packages.LoadAllSyntax | packages.NeedModule, Dir: directory}, "./split/...", "./view")
	requireNoError(t, err)
	graph, err := checker.Analyze([]*analysis.Analyzer{analyzer.Analyzer}, loaded, nil)
	requireNoError(t, err)
	var output strings.Builder
	requireNoError(t, graph.PrintText(&output, -1))
	compareFindings(t, directory, output.String(), "expected", "split", "view")
}

func TestIncludeTestsFlagChecksTestFiles(t *testing.T) {
	directory := copyCorpus(t)
	output, _ := runCommand(directory, executable, "-include-tests", "./blocking")
	compareFindings(t, directory, output, "expected|expected with -include-tests", "blocking")
}

func TestFixCompilesAndRemovesTheFindings(t *testing.T) {
	directory := copyCorpus(t)
	requireSuccess(t, directory, executable, "-fix", "./fix")
	fixed := readFile(t, filepath.Join(directory, "fix/fix.go"))
	for _, expected := range []string{"if c.Sleep(1) != nil {", "if err := c.Sleep(2); err != nil {", "conn.Context().Sleep(3)"} {
		if !strings.Contains(fixed, expected) {
			t.Errorf("expected %q in:\n%s", expected, fixed)
		}
	}
	requireSuccess(t, directory, executable, "./fix") // fails on a type error, such as an unused import
}

func TestEachRemovedOffloadGivesOneFinding(t *testing.T) {
	const offload = "bartender.Offload("
	directory := copyCorpus(t)
	requireSuccess(t, directory, executable, "./server")
	path := filepath.Join(directory, "server/main.go")
	lines, offloadCount := strings.Split(readFile(t, path), "\n"), 0
	for i, line := range lines {
		if !strings.Contains(line, offload) {
			continue
		}
		offloadCount++
		mutated, callIndex := slices.Clone(lines), i
		mutated[i] = strings.Replace(line, offload, "callInline(", 1)
		if strings.HasSuffix(line, "{") {
			callIndex++
		}
		mutated[callIndex] += " // expected: blocks the loop; call it inside bartender.Offload"
		requireNoError(t, os.WriteFile(path, []byte(strings.Join(mutated, "\n")), 0o600))
		output, _ := runCommand(directory, executable, "./server")
		compareFindings(t, directory, output, "expected", "server")
	}
	if offloadCount != 5 {
		t.Errorf("the server has %d calls of Offload, expected 5", offloadCount)
	}
}
