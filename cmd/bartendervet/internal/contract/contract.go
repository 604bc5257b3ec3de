// Package contract derives the rules for each call of Bartender's API from its doc comments.
// The analyzer has no list of Bartender's functions, so it follows the version that a program uses.
package contract

import (
	"go/ast"
	"go/types"
	"regexp"
	"slices"
	"strings"
)

// ModulePath is the import path of Bartender's root package.
const ModulePath = "github.com/bartender/bartender"

// A Mode specifies where code runs.
type Mode uint8

const (
	Unknown      Mode = iota
	Fiber             // on the loop, and may wait
	GuardedFiber      // a Fiber that holds a permit of a Semaphore
	Callback          // on the loop, and must not wait
	Goroutine         // off the loop
)

// IsFiber reports whether code in mode m may wait.
func (m Mode) IsFiber() bool { return m == Fiber || m == GuardedFiber }

// IsOnLoop reports whether m is a fiber or a callback.
func (m Mode) IsOnLoop() bool { return m.IsFiber() || m == Callback }

// Indexes in Argument that select no parameter or no field.
const (
	NoField = -1
	NoView  = -1
)

// An Argument describes a function or http.Handler that an API call receives and runs.
type Argument struct {
	Index         int // in the parameter list, where a receiver has index 0
	Field         int // index of the struct field that contains the function, or NoField
	ViewParameter int // index of the function's parameter that is a view, or NoView
	Mode          Mode
	IsHandler     bool // it is an http.Handler
	IsInline      bool // it runs in the calling fiber
	IsRepeated    bool // one call can run it many times
}

// A Contract is the analysis fact for one exported function or method of the API.
type Contract struct {
	CanWait        bool
	NeedsFiber     bool // it fails in a callback, even if it need not wait
	IsLoopOnly     bool
	DrivesLoop     bool // its caller creates or runs a loop, and so owns it between runs
	ReturnsView    bool
	ViewResult     int  // index of the result that is a view, if ReturnsView
	KeepsArguments bool // it stores a value, or a function to run after it has returned
	IsRead         bool // it expires the views of its receiver
	RetainsView    bool // a view stays valid after it
	Arguments      []Argument
}

// AFact implements analysis.Fact.
func (*Contract) AFact() {}

// IsAPI reports whether packagePath is a public library package of Bartender.
func IsAPI(packagePath string) bool {
	suffix, ok := strings.CutPrefix(packagePath+"/", ModulePath+"/")
	return ok && !strings.HasSuffix(packagePath, "_test") && !slices.ContainsFunc(strings.Split(suffix, "/"), func(element string) bool {
		return slices.Contains([]string{"internal", "examples", "cmd", "bench", "docs"}, element)
	})
}

// The phrases that have a meaning in a doc comment. docs/vet.md lists them.
var (
	canWaitPhrase      = regexp.MustCompile(`\bCan wait[.;]`)
	needsFiberPhrase   = regexp.MustCompile(`\bCall it in a fiber\b`)
	callbackPhrase     = regexp.MustCompile(`\b[Ii]n a callback it\b`)
	loopOnlyPhrase     = regexp.MustCompile(`\bCall (it|both)\b[^.]* on (the|\w+'s) loop\b`)
	anyGoroutinePhrase = regexp.MustCompile(`\bAny goroutine[.,]|\bFrom another goroutine\b`)
	drivesLoopPhrase   = regexp.MustCompile(`\bruns the loop on the calling goroutine\b|\bmakes one turn\b|\bis ready to Run\b`)
	viewPhrase         = regexp.MustCompile(`\bas a view\b|\bslice is valid until\b`)
	retainPhrase       = regexp.MustCompile(`\bkeeps the latest view valid\b`)
	resultPhrase       = regexp.MustCompile(`\breturns its result\b`)
	readPhrase         = regexp.MustCompile(`\bcounts as a read\b`)
	repeatPhrase       = regexp.MustCompile(`\b(for|at|in) (each|every)\b`)
	variantPhrase      = regexp.MustCompile(`^\w+ is (?:the function )?(?:([A-Z]\w*)\.)?([A-Z]\w*)\b`)
	inlinePhrase       = regexp.MustCompile(`\bin the calling fiber\b`)
	guardPhrase        = regexp.MustCompile(`\bholds it while \w+ runs\b`)
	// modePhrase has one group for each of modesByGroup. The first match in a comment applies.
	modePhrase   = regexp.MustCompile(`\b(?:(on a (?:new )?goroutine)|(in (?:a|a new|the|one) fiber|as bartender\.Run does)|(on the loop|as a callback|must not wait))\b`)
	modesByGroup = []Mode{Goroutine, Fiber, Callback}
)

// linkBrackets turns a doc link into plain text.
var linkBrackets = strings.NewReplacer("[", "", "]", "")

// A parser contains the doc comments of one package, with their white space normalized.
type parser struct {
	pkg      *types.Package
	comments map[types.Object]string
}

// ParsePackage returns the Contract of each exported function and method in files.
func ParsePackage(pkg *types.Package, files []*ast.File, info *types.Info) map[*types.Func]*Contract {
	p := parser{pkg, collectComments(files, info)}
	contracts := map[*types.Func]*Contract{}
	for object := range p.comments {
		if function, ok := object.(*types.Func); ok && function.Exported() {
			contracts[function] = p.parseFunction(function)
		}
	}
	return contracts
}

func collectComments(files []*ast.File, info *types.Info) map[types.Object]string {
	comments := map[types.Object]string{}
	addComment := func(doc *ast.CommentGroup, names ...*ast.Ident) {
		for _, name := range names {
			comments[info.Defs[name]] = strings.Join(strings.Fields(linkBrackets.Replace(doc.Text())), " ")
		}
	}
	for _, file := range files {
		ast.Inspect(file, func(node ast.Node) bool {
			switch node := node.(type) {
			case *ast.FuncDecl:
				addComment(node.Doc, node.Name)
				return false
			case *ast.GenDecl:
				for _, spec := range node.Specs {
					if spec, ok := spec.(*ast.TypeSpec); ok {
						addComment(node.Doc, spec.Name)
					}
				}
			case *ast.Field:
				addComment(node.Doc, node.Names...)
			}
			return true
		})
	}
	return comments
}

func (p parser) parseFunction(function *types.Func) *Contract {
	comment, signature := p.comments[function], function.Signature()
	inherited := p.expandVariant(function)
	c := &Contract{
		CanWait:     canWaitPhrase.MatchString(comment),
		RetainsView: retainPhrase.MatchString(comment),
		DrivesLoop:  drivesLoopPhrase.MatchString(comment),
		ReturnsView: viewPhrase.MatchString(inherited) && findByteSlice(signature.Results()) != NoView,
	}
	// The package comments of the root and of fiberfs state defaults that are stricter than the others'.
	isRoot := p.pkg.Path() == ModulePath
	needsFiberByDefault := c.CanWait && (isRoot || p.pkg.Name() == "fiberfs")
	c.NeedsFiber = needsFiberPhrase.MatchString(comment) || needsFiberByDefault && !callbackPhrase.MatchString(inherited)
	isLoopOnlyByDefault := isRoot && usesLoopState(signature)
	c.IsLoopOnly = !c.DrivesLoop && !anyGoroutinePhrase.MatchString(comment) &&
		(isLoopOnlyByDefault || c.NeedsFiber || loopOnlyPhrase.MatchString(comment))
	c.IsRead = signature.Recv() != nil &&
		(c.ReturnsView || strings.HasPrefix(function.Name(), "Read") || readPhrase.MatchString(comment))
	c.ViewResult = findByteSlice(signature.Results())
	for index, parameter := range ListParameters(signature) {
		_, isGeneric := parameter.Type().(*types.TypeParam)
		c.KeepsArguments = c.KeepsArguments || isGeneric || parameter.Type().String() == "any"
		if isRunnable(parameter.Type()) {
			c.Arguments = appendArgument(c.Arguments, index, NoField, parameter.Type(), inherited)
		} else {
			c.Arguments = append(c.Arguments, p.parseFields(index, parameter.Type())...)
		}
	}
	// A call that can wait, or that returns the result of its function, returns after that function.
	if !c.CanWait && slices.ContainsFunc(c.Arguments, func(a Argument) bool { return !a.IsInline && a.Field == NoField }) {
		c.KeepsArguments = !resultPhrase.MatchString(comment)
	}
	return c
}

// expandVariant returns the comment of function. If that begins as "Peek is ReadN ..." does,
// the comment of the function that it names is appended.
func (p parser) expandVariant(function *types.Func) string {
	comment := p.comments[function]
	match := variantPhrase.FindStringSubmatch(comment)
	if match == nil {
		return comment
	}
	typeName, name := match[1], match[2]
	original, receiver := p.pkg.Scope().Lookup(name), p.pkg.Scope().Lookup(typeName)
	if own := function.Signature().Recv(); receiver == nil && own != nil {
		receiver = own
	}
	if receiver != nil {
		if method, _, _ := types.LookupFieldOrMethod(receiver.Type(), true, p.pkg, name); method != nil && method != function {
			original = method
		}
	}
	if original, ok := original.(*types.Func); ok && original.Origin() != function {
		return comment + " " + p.expandVariant(original.Origin())
	}
	return comment
}

// parseFields returns an Argument for each exported field of a struct parameter that is run.
func (p parser) parseFields(index int, parameterType types.Type) (arguments []Argument) {
	named, ok := types.Unalias(dereference(parameterType)).(*types.Named)
	if !ok {
		return nil
	}
	structure, ok := named.Underlying().(*types.Struct)
	if !ok {
		return nil
	}
	for i := range structure.NumFields() {
		if field := structure.Field(i); field.Exported() && isRunnable(field.Type()) {
			comment := p.comments[field] + " " + p.comments[named.Obj()]
			arguments = appendArgument(arguments, index, i, field.Type(), comment)
		}
	}
	return arguments
}

// appendArgument appends an Argument if comment specifies where a value of type t runs.
func appendArgument(arguments []Argument, index, field int, t types.Type, comment string) []Argument {
	argument := Argument{Index: index, Field: field, ViewParameter: NoView, IsHandler: isHandler(t)}
	argument.IsRepeated = argument.IsHandler || field != NoField ||
		repeatPhrase.MatchString(comment) || anyGoroutinePhrase.MatchString(comment)
	if signature, ok := t.Underlying().(*types.Signature); ok && viewPhrase.MatchString(comment) {
		argument.ViewParameter = findByteSlice(signature.Params())
	}
	groups := modePhrase.FindStringSubmatch(comment)
	switch {
	case guardPhrase.MatchString(comment):
		argument.Mode, argument.IsInline = GuardedFiber, true
	case inlinePhrase.MatchString(comment):
		argument.Mode, argument.IsInline = Fiber, true
	case groups != nil:
		argument.Mode = modesByGroup[slices.IndexFunc(groups[1:], func(group string) bool { return group != "" })]
	default:
		return arguments
	}
	return append(arguments, argument)
}

// ListParameters returns the receiver of signature, if it has one, and then its parameters.
func ListParameters(signature *types.Signature) (parameters []*types.Var) {
	if receiver := signature.Recv(); receiver != nil {
		parameters = append(parameters, receiver)
	}
	return slices.AppendSeq(parameters, signature.Params().Variables())
}

// usesLoopState reports whether signature takes a pointer to a struct that is not an error, or
// a struct with unexported fields. In the root package, those belong to a loop.
func usesLoopState(signature *types.Signature) bool {
	errorInterface := types.Universe.Lookup("error").Type().Underlying().(*types.Interface)
	return slices.ContainsFunc(ListParameters(signature), func(parameter *types.Var) bool {
		structure, ok := dereference(parameter.Type()).Underlying().(*types.Struct)
		return ok && !types.Implements(parameter.Type(), errorInterface) &&
			slices.ContainsFunc(slices.Collect(structure.Fields()), func(field *types.Var) bool {
				return !field.Exported() && field.Pkg().Path() == ModulePath
			})
	})
}

func dereference(t types.Type) types.Type {
	if pointer, ok := t.(*types.Pointer); ok {
		return pointer.Elem()
	}
	return t
}

func isHandler(t types.Type) bool { return t.String() == "net/http.Handler" }

// isRunnable reports whether t is an http.Handler, a function that is not an option, or a slice of either.
func isRunnable(t types.Type) bool {
	if slice, ok := t.(*types.Slice); ok {
		t = slice.Elem()
	}
	_, isFunction := t.Underlying().(*types.Signature)
	return isFunction && !strings.HasSuffix(t.String(), "Option") || isHandler(t)
}

func findByteSlice(tuple *types.Tuple) int {
	return slices.IndexFunc(slices.Collect(tuple.Variables()), func(v *types.Var) bool { return v.Type().String() == "[]byte" })
}
