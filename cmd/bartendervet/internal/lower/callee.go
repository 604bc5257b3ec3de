package lower

import (
	"go/types"
	"slices"
	"strings"

	"golang.org/x/tools/go/ssa"

	"github.com/bartender/bartender/cmd/bartendervet/internal/blocking"
	"github.com/bartender/bartender/cmd/bartendervet/internal/contract"
	"github.com/bartender/bartender/cmd/bartendervet/internal/ir"
)

type calleeKey struct {
	function *types.Func
	receiver types.Type
}

// describeCall returns the Callee of a static or interface call, and nil for a function value.
func (p *packageBuilder) describeCall(call *ssa.CallCommon) *ir.Callee {
	var receiver types.Type
	if syntax := p.calls[call.Pos()]; syntax != nil {
		receiver = blocking.FindReceiverType(p.pass.TypesInfo, syntax)
	}
	if call.IsInvoke() {
		return p.describeObject(call.Method, receiver)
	}
	function, ok := call.Value.(*ssa.Function)
	if !ok {
		return nil
	}
	callee := p.referenceFunction(function)
	if object, ok := function.Object().(*types.Func); ok && receiver != nil {
		return p.describeObject(object, receiver)
	}
	return callee
}

func (p *packageBuilder) referenceFunction(function *ssa.Function) *ir.Callee {
	callee := p.describeFunction(function)
	p.referenced[callee.Name] = true
	return callee
}

// describeFunction resolves a wrapper or a generic instance to the declared function.
func (p *packageBuilder) describeFunction(function *ssa.Function) *ir.Callee {
	if object, ok := function.Object().(*types.Func); ok && !strings.HasPrefix(function.Name(), "init#") {
		return p.describeObject(object, nil)
	}
	return &ir.Callee{Name: function.String(), DisplayName: ir.LiteralName}
}

// describeObject returns the Callee for function. receiver is as for blocking.FindKnownCause.
func (p *packageBuilder) describeObject(function *types.Func, receiver types.Type) *ir.Callee {
	function = function.Origin()
	key := calleeKey{function, receiver}
	if callee := p.callees[key]; callee != nil {
		return callee
	}
	signature := function.Signature()
	callee := &ir.Callee{
		Name:        function.FullName(),
		DisplayName: strings.TrimPrefix(blocking.FormatName(function, receiver), "main."),
		Cause:       blocking.FindKnownCause(function, receiver),
	}
	p.callees[key] = callee
	if signature.Recv() != nil {
		callee.MethodName, callee.IsAbstract = function.Name(), types.IsInterface(signature.Recv().Type())
	}
	if function.Pkg() == nil {
		return callee
	}
	if fact := new(contract.Contract); p.pass.ImportObjectFact(function, fact) {
		callee.Contract = fact
	}
	if fact := new(blocking.Cause); callee.Cause == nil && p.pass.ImportObjectFact(function, fact) {
		callee.Cause = fact
	}
	for _, parameter := range contract.ListParameters(signature) {
		callee.Roles = append(callee.Roles, classifyRole(parameter.Type()))
	}
	if callee.IsAbstract && receiver != nil && isRouterType(receiver) { // the method can be from an embedded interface
		callee.Roles[0] = ir.RoleHandler
	}
	if !slices.ContainsFunc(callee.Roles, func(role ir.Role) bool { return role != ir.RoleNone }) {
		callee.Roles = nil
	}
	if signature.Results().Len() > 0 {
		callee.ResultRole = classifyRole(signature.Results().At(0).Type())
	}
	return callee
}

// listMethods returns the method table for a value of type concrete in the interface abstract.
func (p *packageBuilder) listMethods(concrete, abstract types.Type) map[string]ir.Method {
	methods := map[string]ir.Method{}
	for method := range abstract.Underlying().(*types.Interface).Methods() {
		object, path, _ := types.LookupFieldOrMethod(concrete, true, method.Pkg(), method.Name())
		if function, ok := object.(*types.Func); ok {
			methods[method.Name()] = ir.Method{Callee: p.describeObject(function, concrete), Path: path[:len(path)-1]}
		}
	}
	return methods
}

// classifyRole returns the Role of t, or of its elements if it is a slice.
func classifyRole(t types.Type) ir.Role {
	if slice, ok := t.Underlying().(*types.Slice); ok {
		t = slice.Elem()
	}
	signature, isFunction := t.Underlying().(*types.Signature)
	switch {
	case isFunction && isHandlerSignature(signature), !isFunction && isRouterType(t):
		return ir.RoleHandler
	case !isFunction || signature.Params().Len() != 1 || !isRouterType(signature.Params().At(0).Type()):
		return ir.RoleNone
	case signature.Results().Len() == 0:
		return ir.RoleSubrouter
	}
	return ir.RoleMiddleware
}

// isRouterType reports whether t is an http.Handler, or one of gin's route groups.
func isRouterType(t types.Type) bool {
	if method, _, _ := types.LookupFieldOrMethod(t, false, nil, "ServeHTTP"); method != nil {
		return true
	}
	path, name := getTypeName(t)
	return path == ginPath && slices.Contains([]string{"RouterGroup", "IRouter", "IRoutes"}, name)
}

const ginPath = "github.com/gin-gonic/gin"

func isHandlerSignature(signature *types.Signature) bool {
	parameters := signature.Params()
	if parameters.Len() == 0 {
		return false
	}
	path, name := getTypeName(parameters.At(0).Type())
	if parameters.Len() == 1 {
		return path == ginPath && name == "Context"
	}
	_, secondName := getTypeName(parameters.At(1).Type())
	return path == "net/http" && name == "ResponseWriter" && secondName == "Request"
}

// hasAPIParameter reports whether signature has a parameter of a Bartender type with one of typeNames.
func hasAPIParameter(signature *types.Signature, typeNames ...string) bool {
	for parameter := range signature.Params().Variables() {
		path, name := getTypeName(parameter.Type())
		if contract.IsAPI(path) && slices.Contains(typeNames, name) {
			return true
		}
	}
	return false
}

// getTypeName returns the package path and the name of t, or of the type that it points to.
func getTypeName(t types.Type) (path, name string) {
	if pointer, ok := types.Unalias(t).(*types.Pointer); ok {
		t = pointer.Elem()
	}
	if named, ok := types.Unalias(t).(*types.Named); ok && named.Obj().Pkg() != nil {
		return named.Obj().Pkg().Path(), named.Obj().Name()
	}
	return "", ""
}
