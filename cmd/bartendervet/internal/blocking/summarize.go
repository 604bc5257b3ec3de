package blocking

import (
	"go/ast"
	"go/token"
	"go/types"
	"regexp"
	"strings"

	"golang.org/x/tools/go/analysis"
	"golang.org/x/tools/go/types/typeutil"
)

// skippedPackages matches logging libraries, which block only to flush before a fatal exit, and
// go-redis, which FindKnownCause covers.
var skippedPackages = regexp.MustCompile(`/(\w*log|logrus|logr|zap|go-redis)(/|$)`)

type summarizer struct {
	pass   *analysis.Pass
	bodies map[*types.Func]*ast.BlockStmt // of the functions that have not been visited
	causes map[*types.Func]*Cause
}

// Summarize exports a Cause for each exported function of a third-party package that reaches a
// blocking operation through static calls. Libraries use channels as short locks and as free
// lists, so a channel operation counts only if it waits for a timer or a context.
func Summarize(pass *analysis.Pass) {
	if skippedPackages.MatchString(pass.Pkg.Path()) {
		return
	}
	s := summarizer{pass, map[*types.Func]*ast.BlockStmt{}, map[*types.Func]*Cause{}}
	var functions []*types.Func
	for _, file := range pass.Files {
		for _, declaration := range file.Decls {
			if declaration, ok := declaration.(*ast.FuncDecl); ok && declaration.Body != nil {
				function := pass.TypesInfo.Defs[declaration.Name].(*types.Func)
				functions = append(functions, function)
				s.bodies[function] = declaration.Body
			}
		}
	}
	for _, function := range functions {
		// A constructor blocks only with some options, such as a host name to resolve.
		if cause := s.findFunctionCause(function); cause != nil && function.Exported() && !strings.HasPrefix(function.Name(), "New") {
			pass.ExportObjectFact(function, cause)
		}
	}
}

func (s summarizer) findFunctionCause(function *types.Func) *Cause {
	if function.Pkg() != s.pass.Pkg {
		if cause := new(Cause); s.pass.ImportObjectFact(function, cause) {
			return cause
		}
		return nil
	}
	if body := s.bodies[function]; body != nil {
		delete(s.bodies, function)
		s.causes[function] = s.findCause(body)
	}
	return s.causes[function]
}

// findCause returns the Cause of the first blocking operation under root, or nil.
func (s summarizer) findCause(root ast.Node) (cause *Cause) {
	ast.Inspect(root, func(node ast.Node) bool {
		if cause != nil {
			return false
		}
		switch node := node.(type) {
		case *ast.FuncLit, *ast.GoStmt:
			return false
		case *ast.SelectStmt:
			cause = s.findSelectCause(node)
			return false
		case *ast.UnaryExpr:
			if node.Op == token.ARROW && s.isTimerOrContext(node.X) {
				cause = &Cause{[]string{"channel receive"}, AdviceOffload}
			}
		case *ast.CallExpr:
			cause = s.findCallCause(node)
		}
		return true
	})
	return cause
}

func (s summarizer) findSelectCause(statement *ast.SelectStmt) (cause *Cause) {
	for _, clause := range statement.Body.List {
		operation := clause.(*ast.CommClause).Comm
		if operation == nil {
			return nil
		}
		if s.findCause(operation) != nil {
			cause = &Cause{[]string{"select"}, AdviceOffload}
		}
	}
	return cause
}

func (s summarizer) findCallCause(call *ast.CallExpr) *Cause {
	callee, ok := typeutil.Callee(s.pass.TypesInfo, call).(*types.Func)
	if !ok {
		return nil
	}
	callee = callee.Origin()
	receiver := FindReceiverType(s.pass.TypesInfo, call)
	cause := FindKnownCause(callee, receiver)
	if cause == nil {
		cause = s.findFunctionCause(callee)
	}
	if cause == nil {
		return nil
	}
	return &Cause{append([]string{FormatName(callee, receiver)}, cause.Chain...), AdviceOffload}
}

func (s summarizer) isTimerOrContext(channel ast.Expr) bool {
	if call, ok := channel.(*ast.CallExpr); ok {
		if callee, ok := typeutil.Callee(s.pass.TypesInfo, call).(*types.Func); ok {
			return callee.FullName() == "(context.Context).Done" || callee.FullName() == "time.After"
		}
	}
	return false
}

// FindReceiverType returns the type of x if call has the form x.Method(...), and otherwise nil.
func FindReceiverType(info *types.Info, call *ast.CallExpr) types.Type {
	if selector, ok := ast.Unparen(call.Fun).(*ast.SelectorExpr); ok {
		if selection := info.Selections[selector]; selection != nil && selection.Kind() == types.MethodVal {
			return selection.Recv()
		}
	}
	return nil
}
