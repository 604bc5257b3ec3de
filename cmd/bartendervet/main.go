// Bartendervet reports mistakes in code that runs on a Bartender event loop: blocking calls,
// locks held across a wait, expired views, calls from the wrong goroutine, and stale reads.
//
// Usage:
//
//	bartendervet [-fix] [-diff] [-json] [-include-tests] [build flags] [packages]
//	go vet -vettool=$(which bartendervet) [packages]
//
// The exit status is 1 if there is a finding. See docs/vet.md.
package main

import (
	"errors"
	"log"
	"os"
	"os/exec"
	"slices"
	"strings"

	"golang.org/x/tools/go/analysis/singlechecker"

	"github.com/bartender/bartender/cmd/bartendervet/analyzer"
)

func main() {
	log.SetFlags(0)
	log.SetPrefix("bartendervet: ")
	args := os.Args[1:]
	if slices.ContainsFunc(args, isDriverArgument) {
		singlechecker.Main(analyzer.Analyzer)
	}
	err := runGoVet(args)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		os.Exit(exit.ExitCode())
	}
	if err != nil {
		log.Fatal(err)
	}
}

// isDriverArgument reports whether arg requests help or is part of the -vettool protocol.
func isDriverArgument(arg string) bool {
	return slices.Contains([]string{"-V=full", "-flags", "-h", "-help", "--help"}, arg) || strings.HasSuffix(arg, ".cfg")
}

// runGoVet runs this executable under go vet, which caches the result for each package.
// singlechecker would type-check every dependency again in each run.
func runGoVet(args []string) error {
	executable, err := os.Executable()
	if err != nil {
		return err
	}
	command := exec.Command("go", append([]string{"vet", "-vettool=" + executable}, args...)...)
	command.Stdout, command.Stderr = os.Stdout, os.Stderr
	return command.Run()
}
