package analyzer

import (
	"go/ast"
	"go/token"
	"strings"

	"golang.org/x/tools/go/analysis"
)

const ignoreDirective = "bartendervet:ignore"

type sourceLine struct {
	file string
	line int
}

// findSilencedLines returns the lines that an ignore comment applies to: its own if it follows
// code, and otherwise the one after its comment group. It reports a comment that has no reason.
func findSilencedLines(pass *analysis.Pass, files []*ast.File) map[sourceLine]bool {
	silenced := map[sourceLine]bool{}
	for _, file := range files {
		lines := pass.Fset.File(file.FileStart)
		for _, group := range file.Comments {
			for _, comment := range group.List {
				words := strings.Fields(strings.TrimPrefix(comment.Text, "//"))
				if len(words) == 0 || words[0] != ignoreDirective {
					continue
				}
				if len(words) == 1 || words[1] == "//" {
					pass.Report(analysis.Diagnostic{Pos: comment.Pos(), Category: "ignore", Message: ignoreDirective + " needs a reason; write it after the directive"})
					continue
				}
				line := lines.PositionFor(comment.Pos(), false).Line
				if !hasCodeBetween(file, lines.LineStart(line), comment.Pos()) {
					line = lines.PositionFor(group.End(), false).Line + 1
				}
				silenced[sourceLine{lines.Name(), line}] = true
			}
		}
	}
	return silenced
}

// hasCodeBetween reports whether a node of file begins or ends between start and end.
func hasCodeBetween(file *ast.File, start, end token.Pos) bool {
	for node := range ast.Preorder(file) {
		if start <= node.Pos() && node.Pos() < end || start < node.End() && node.End() <= end {
			return true
		}
	}
	return false
}
