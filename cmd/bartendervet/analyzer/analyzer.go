// Package analyzer exports the Analyzer of bartendervet, for golangci-lint, editors and other drivers.
package analyzer

import (
	"bytes"
	"cmp"
	"encoding/gob"
	"fmt"
	"go/ast"
	"go/token"
	"go/types"
	"slices"
	"strings"

	"golang.org/x/tools/go/analysis"

	"github.com/bartender/bartender/cmd/bartendervet/internal/blocking"
	"github.com/bartender/bartender/cmd/bartendervet/internal/contract"
	"github.com/bartender/bartender/cmd/bartendervet/internal/flow"
	"github.com/bartender/bartender/cmd/bartendervet/internal/ir"
	"github.com/bartender/bartender/cmd/bartendervet/internal/lower"
)

// Analyzer reports mistakes in code that runs on a Bartender event loop. The category of a
// diagnostic is "blocking", "lock", "view", "goroutine", "stale" or "ignore".
var Analyzer = &analysis.Analyzer{
	Name: "bartendervet",
	Doc: `report mistakes in code that runs on a Bartender event loop

It reports calls that block the loop, a sync.Mutex that is held across a wait, a view that is used
after it has expired, calls from the wrong goroutine, and writes of values read before a wait.
A comment "//bartendervet:ignore REASON" silences the findings on its line, or on the next line.`,
	Run:       run,
	FactTypes: []analysis.Fact{new(contract.Contract), new(blocking.Cause), new(moduleFact)},
}

var includeTests bool

func init() {
	Analyzer.Flags.BoolVar(&includeTests, "include-tests", false, "also check _test.go files")
}

// A moduleFact contains the user's code that a package depends on, and the package itself. Drivers
// pass on the package facts of direct imports only, so it includes the indirect ones.
type moduleFact struct {
	Packages []encodedPackage // each after its dependencies
	UsesLoop bool             // one of Packages imports Bartender
}

// An encodedPackage is decoded only by the packages that use a loop.
type encodedPackage struct {
	Path     string
	Code     []byte     // an ir.Package
	Findings []flow.Key // that its analysis has reported
}

func (*moduleFact) AFact() {}

func (f *moduleFact) String() string { return fmt.Sprintf("%d packages", len(f.Packages)) }

func run(pass *analysis.Pass) (any, error) {
	isAPI := contract.IsAPI(pass.Pkg.Path())
	if isAPI {
		for function, fact := range contract.ParsePackage(pass.Pkg, pass.Files, pass.TypesInfo) {
			pass.ExportObjectFact(function, fact)
		}
	}
	switch {
	case isStandardPackage(pass):
	case isUserPackage(pass):
		return nil, checkPackage(pass)
	case !isAPI:
		blocking.Summarize(pass)
	}
	return nil, nil
}

func isStandardPackage(pass *analysis.Pass) bool {
	if pass.Module != nil && pass.Module.Path != "" && pass.Module.Path != "std" {
		return false
	}
	if len(pass.Files) == 0 {
		return true
	}
	firstElement, _, _ := strings.Cut(pass.Pkg.Path(), "/")
	return !strings.Contains(firstElement, ".") && firstElement != "command-line-arguments"
}

// isUserPackage reports whether the package is in the main module or its workspace.
func isUserPackage(pass *analysis.Pass) bool { return pass.Module == nil || pass.Module.Version == "" }

func isExcludedFile(name string) bool { return !includeTests && strings.HasSuffix(name, "_test.go") }

func checkPackage(pass *analysis.Pass) error {
	files := slices.DeleteFunc(slices.Clone(pass.Files), func(file *ast.File) bool {
		return isExcludedFile(pass.Fset.File(file.FileStart).Name())
	})
	silenced := findSilencedLines(pass, files)
	code := lower.BuildPackage(pass, files, func(pos token.Pos) ir.Position {
		position := pass.Fset.PositionFor(pos, false)
		// The package initializer has the function literals of excluded files too.
		isSilenced := silenced[sourceLine{position.Filename, position.Line}] || isExcludedFile(position.Filename)
		return ir.Position{File: position.Filename, Line: position.Line, Column: position.Column, IsSilenced: isSilenced}
	})
	fact := importModuleFacts(pass)
	current := encodedPackage{Path: pass.Pkg.Path()}
	if fact.UsesLoop {
		var err error
		if current.Findings, err = reportFindings(pass, fact.Packages, code); err != nil {
			return err
		}
	}
	if contract.IsAPI(pass.Pkg.Path()) {
		return nil // its importers use its contracts
	}
	var buffer bytes.Buffer
	if err := gob.NewEncoder(&buffer).Encode(code); err != nil {
		return fmt.Errorf("encoding package %s: %w", current.Path, err)
	}
	current.Code = buffer.Bytes()
	fact.Packages = append(fact.Packages, current)
	pass.ExportPackageFact(fact)
	return nil
}

// importModuleFacts returns the union of the facts of the imported packages.
func importModuleFacts(pass *analysis.Pass) *moduleFact {
	union, isIncluded := &moduleFact{UsesLoop: contract.IsAPI(pass.Pkg.Path())}, map[string]bool{}
	for _, imported := range slices.SortedFunc(slices.Values(pass.Pkg.Imports()), func(a, b *types.Package) int { return cmp.Compare(a.Path(), b.Path()) }) {
		var fact moduleFact
		pass.ImportPackageFact(imported, &fact)
		union.UsesLoop = union.UsesLoop || fact.UsesLoop || contract.IsAPI(imported.Path())
		for _, pkg := range fact.Packages {
			if !isIncluded[pkg.Path] {
				isIncluded[pkg.Path] = true
				union.Packages = append(union.Packages, pkg)
			}
		}
	}
	return union
}

// reportFindings reports the findings in code that no dependency has reported, and returns their keys.
func reportFindings(pass *analysis.Pass, dependencies []encodedPackage, code *ir.Package) (keys []flow.Key, err error) {
	var packages []*ir.Package
	isReported := map[flow.Key]bool{}
	for _, dependency := range dependencies {
		decoded := new(ir.Package)
		if err := gob.NewDecoder(bytes.NewReader(dependency.Code)).Decode(decoded); err != nil {
			return nil, fmt.Errorf("decoding package %s: %w", dependency.Path, err)
		}
		packages = append(packages, decoded)
		for _, key := range dependency.Findings {
			isReported[key] = true
		}
	}
	for _, finding := range flow.Check(append(packages, code)) {
		if isReported[finding.GetKey()] {
			continue
		}
		keys = append(keys, finding.GetKey())
		file, pos := resolvePosition(pass, finding.Position)
		diagnostic := analysis.Diagnostic{Pos: pos, Category: finding.Check, Message: finding.Message}
		if finding.IsFiberSleep && file != nil {
			diagnostic.SuggestedFixes = suggestSleepFix(pass, file, pos)
		}
		pass.Report(diagnostic)
	}
	return keys, nil
}

// resolvePosition returns the token.Pos for position, and its file if that is in the package.
// A file of another package is added to the file set, with enough lines and columns.
func resolvePosition(pass *analysis.Pass, position ir.Position) (*ast.File, token.Pos) {
	for _, file := range pass.Files {
		if lines := pass.Fset.File(file.FileStart); lines.Name() == position.File {
			return file, lines.LineStart(position.Line) + token.Pos(position.Column-1)
		}
	}
	lines := pass.Fset.AddFile(position.File, -1, position.Line+position.Column)
	for offset := 1; offset < position.Line; offset++ {
		lines.AddLine(offset)
	}
	return nil, lines.LineStart(position.Line) + token.Pos(position.Column-1)
}
