//go:build linux

package proc

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

const libraryModule = "github.com/bartender/bartender"

// A Source selects the version of the library that programs are built with. The benchmark's own code always comes from
// the current module, so that two builds differ in nothing else.
type Source struct {
	Baseline string // the root of another checkout; if empty, the current one
}

// Build is Source.Build for the current checkout.
func Build(pkg string) (string, error) { return Source{}.Build(pkg) }

// Build compiles a main package, once in a run, and returns the program's path.
func (s Source) Build(pkg string) (string, error) { return s.compileOnce(pkg, "", "build") }

// BuildTest is Build for the tests of a package.
func (s Source) BuildTest(pkg string) (string, error) {
	return s.compileOnce(pkg, ".test", "test", "-c")
}

// buildErrors holds the result of each compilation in this run, by the program's path.
var buildErrors = map[string]error{}

// compileOnce keeps programs in the user's cache directory, so that a run links only those that have changed. Each pair
// of working directory and baseline has its own subdirectory, so that runs in several checkouts do not interfere.
func (s Source) compileOnce(pkg, suffix string, goCommand ...string) (string, error) {
	cacheDir, cacheErr := os.UserCacheDir()
	workingDir, err := os.Getwd()
	if err := errors.Join(cacheErr, err); err != nil {
		return "", err
	}
	digest := sha256.Sum256([]byte(workingDir + "\x00" + s.Baseline))
	program := filepath.Join(cacheDir, "bartender-bench", fmt.Sprintf("%x", digest[:6]), path.Base(pkg)+suffix)
	if _, ok := buildErrors[program]; !ok {
		buildErrors[program] = s.compile(pkg, program, goCommand)
	}
	return program, buildErrors[program]
}

func (s Source) compile(pkg, program string, goCommand []string) error {
	flags := []string{"-buildvcs=false", "-o", program}
	if s.Baseline != "" {
		modFile, err := s.writeModFile(filepath.Dir(program))
		if err != nil {
			return err
		}
		flags = append(flags, "-mod=mod", "-modfile", modFile)
	}
	_, err := BothCores.Output("go", slices.Concat(goCommand, flags, []string{pkg})...)
	return err
}

// writeModFile copies the current go.mod and go.sum to outputDir, with the library replaced by s.Baseline.
func (s Source) writeModFile(outputDir string) (string, error) {
	baseline, absErr := filepath.Abs(s.Baseline)
	current, err := BothCores.Output("go", "env", "GOMOD")
	if err := errors.Join(absErr, err, os.MkdirAll(outputDir, 0o777)); err != nil {
		return "", err
	}
	for _, name := range []string{"go.mod", "go.sum"} {
		content, err := os.ReadFile(filepath.Join(filepath.Dir(strings.TrimSpace(string(current))), name))
		if err != nil {
			return "", err
		}
		if err := os.WriteFile(filepath.Join(outputDir, name), content, 0o666); err != nil {
			return "", err
		}
	}
	modFile := filepath.Join(outputDir, "go.mod")
	_, err = BothCores.Output("go", "mod", "edit", "-replace", libraryModule+"="+baseline, modFile)
	return modFile, err
}
