package analyzer

import (
	"go/ast"
	"go/token"
	"go/types"
	"slices"

	"golang.org/x/tools/go/analysis"
	"golang.org/x/tools/go/ast/astutil"

	"github.com/bartender/bartender/cmd/bartendervet/internal/contract"
)

// suggestSleepFix returns the fix that replaces the call of time.Sleep at pos with Context.Sleep,
// or nil if there is no safe one. In a cancelled fiber Context.Sleep returns immediately, so in a
// for statement its error must end the function.
func suggestSleepFix(pass *analysis.Pass, file *ast.File, pos token.Pos) []analysis.SuggestedFix {
	path, _ := astutil.PathEnclosingInterval(file, pos, pos+1)
	index := slices.IndexFunc(path, func(node ast.Node) bool { _, ok := node.(*ast.ExprStmt); return ok })
	loop := findContextExpression(pass.Pkg, pos)
	if index < 0 || path[index].Pos() != pos || loop == "" {
		return nil
	}
	call, ok := path[index].(*ast.ExprStmt).X.(*ast.CallExpr)
	if !ok {
		return nil
	}
	prefix, suffix := "", ""
	if signature, isInLoop := findEnclosingFunction(pass.TypesInfo, path[index:]); isInLoop {
		switch results := signature.Results(); {
		case !isInStatementList(path[index+1]):
			return nil
		case results.Len() == 0:
			prefix, suffix = "if ", " != nil {\nreturn\n}"
		case results.Len() == 1 && results.At(0).Type().String() == "error":
			prefix, suffix = "if err := ", "; err != nil {\nreturn err\n}"
		default:
			return nil
		}
	}
	edits := []analysis.TextEdit{{Pos: call.Fun.Pos(), End: call.Fun.End(), NewText: []byte(prefix + loop + ".Sleep")}}
	if suffix != "" {
		edits = append(edits, analysis.TextEdit{Pos: call.End(), End: call.End(), NewText: []byte(suffix)})
	}
	return []analysis.SuggestedFix{{Message: "Replace time.Sleep with " + loop + ".Sleep", TextEdits: edits}}
}

func isInStatementList(parent ast.Node) bool {
	switch parent.(type) {
	case *ast.BlockStmt, *ast.CaseClause:
		return true
	}
	return false
}

// findEnclosingFunction returns the signature of the innermost function in path, and whether a
// loop of that function is in path too.
func findEnclosingFunction(info *types.Info, path []ast.Node) (signature *types.Signature, isInLoop bool) {
	for _, node := range path {
		switch node := node.(type) {
		case *ast.ForStmt, *ast.RangeStmt:
			isInLoop = true
		case *ast.FuncLit:
			return info.TypeOf(node).(*types.Signature), isInLoop
		case *ast.FuncDecl:
			return info.Defs[node.Name].Type().(*types.Signature), isInLoop
		}
	}
	return nil, false
}

// findContextExpression returns an expression for the Context at pos: a variable, or else the
// Context method of the innermost connection. It returns "" if there is none, or several variables.
func findContextExpression(pkg *types.Package, pos token.Pos) string {
	const contextType = "*" + contract.ModulePath + ".Context"
	var variables, methods []string
	innermost := pkg.Scope().Innermost(pos)
	for scope := innermost; scope != nil && scope != types.Universe; scope = scope.Parent() {
		for _, name := range scope.Names() {
			variable, ok := scope.Lookup(name).(*types.Var)
			if _, visible := innermost.LookupParent(name, pos); !ok || visible != variable {
				continue
			}
			if variable.Type().String() == contextType {
				variables = append(variables, name)
			}
			if member, _, _ := types.LookupFieldOrMethod(variable.Type(), true, pkg, "Context"); member != nil && member.Type().String() == "func() "+contextType {
				methods = append(methods, name+".Context()")
			}
		}
	}
	if variables == nil && methods != nil {
		return methods[0]
	}
	if len(variables) != 1 {
		return ""
	}
	return variables[0]
}
