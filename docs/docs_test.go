// Package docs_test compiles the Go code in the manual.
package docs_test

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/bartender/bartender"

// implicitImports are the packages that a code block with no package clause may use without importing them.
var implicitImports = []string{
	"bufio", "bytes", "context", "crypto/tls", "encoding/json", "errors", "expvar", "fmt", "io", "log", "net", "net/http",
	"os", "os/exec", "os/signal", "slices", "strings", "syscall", "testing", "time",
	module, module + "/events", module + "/fiberfs", module + "/fiberhttp", module + "/fibernet", module + "/fiberws",
	module + "/monitor", module + "/monitor/probe", module + "/sim",
}

func readPages(t *testing.T) map[string]string {
	names, err := filepath.Glob("*.md")
	require.NoError(t, err)
	texts := map[string]string{}
	for _, name := range append(names, "../README.md", "../bench/README.md") {
		text, err := os.ReadFile(name)
		require.NoError(t, err)
		texts[name] = string(text)
	}
	return texts
}

func buildSourceFile(block string) string {
	if strings.HasPrefix(block, "package ") {
		return block
	}
	file := "package block\n"
	for _, pkg := range implicitImports {
		if regexp.MustCompile(`\b` + path.Base(pkg) + `\.[A-Z]`).MatchString(block) {
			file += fmt.Sprintf("import %q\n", pkg)
		}
	}
	return file + block
}

// readGoBlocks returns each Go block of the manual as a source file, by a directory name for it.
func readGoBlocks(t *testing.T) map[string]string {
	sources := map[string]string{}
	for name, text := range readPages(t) {
		for i, match := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(text, -1) {
			pkg := fmt.Sprintf("%s_%d", strings.Trim(strings.NewReplacer("/", "_", ".", "_").Replace(name), "_"), i+1)
			sources[pkg] = buildSourceFile(match[1])
		}
	}
	return sources
}

func TestGoBlocksHaveNoFindings(t *testing.T) {
	executable := os.Getenv("BARTENDERVET")
	if executable == "" {
		t.Skip("BARTENDERVET is not set to the path of bartendervet")
	}
	// go vet needs real directories in the module. The underscore hides them from ./... patterns.
	directory, err := os.MkdirTemp(".", "_blocks")
	require.NoError(t, err)
	defer os.RemoveAll(directory)
	var args []string
	for pkg, source := range readGoBlocks(t) {
		require.NoError(t, os.Mkdir(filepath.Join(directory, pkg), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(directory, pkg, "block.go"), []byte(source), 0o600))
		args = append(args, "./"+filepath.Join(directory, pkg))
	}
	out, err := exec.Command(executable, args...).CombinedOutput()
	assert.NoError(t, err, "%s", out)
}

func TestEveryGoBlockCompiles(t *testing.T) {
	dir, overlay := t.TempDir(), map[string]string{}
	args := []string{"build", "-overlay", filepath.Join(dir, "overlay.json")}
	for pkg, content := range readGoBlocks(t) {
		source := filepath.Join(dir, pkg+".go")
		require.NoError(t, os.WriteFile(source, []byte(content), 0o600))
		overlay[filepath.Join(pkg, "block.go")] = source
		args = append(args, "./"+pkg)
	}
	require.Greater(t, len(overlay), 1)
	overlayJSON, err := json.Marshal(map[string]map[string]string{"Replace": overlay})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(args[2], overlayJSON, 0o600))
	out, err := exec.Command("go", args...).CombinedOutput()
	assert.NoError(t, err, "%s", out)
}

// listAnchors returns the URL fragments of the headings in page.
func listAnchors(page string) (fragments []string) {
	punctuation := regexp.MustCompile(`[^\w -]`)
	for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)`).FindAllStringSubmatch(page, -1) {
		words := punctuation.ReplaceAllString(strings.ToLower(heading[1]), "")
		fragments = append(fragments, strings.ReplaceAll(words, " ", "-"))
	}
	return fragments
}

func TestEveryLocalLinkResolves(t *testing.T) {
	for name, text := range readPages(t) {
		prose := regexp.MustCompile("(?s)```.*?```|`.*?`").ReplaceAllString(text, "")
		for _, match := range regexp.MustCompile(`\]\(([^):]+)\)`).FindAllStringSubmatch(prose, -1) {
			file, fragment, _ := strings.Cut(match[1], "#")
			target := name
			if file != "" {
				target = filepath.Join(filepath.Dir(name), file)
			}
			_, err := os.Stat(target)
			if assert.NoError(t, err, "in %s", name) && fragment != "" {
				page, err := os.ReadFile(target)
				require.NoError(t, err)
				assert.Contains(t, listAnchors(string(page)), fragment, "in %s", name)
			}
		}
	}
}
