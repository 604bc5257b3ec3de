// Package ir defines the serializable form of the user's functions. Whether a function runs on
// the loop is often decided in a package that imports it, so its body is passed on as a fact.
package ir

import (
	"github.com/bartender/bartender/cmd/bartendervet/internal/blocking"
	"github.com/bartender/bartender/cmd/bartendervet/internal/contract"
)

// A Package contains the functions of one package, with each literal after its parent.
type Package struct {
	Path      string
	Functions []*Function
}

// A Position is a source location.
type Position struct {
	File         string
	Line, Column int
	IsSilenced   bool // an ignore comment applies to the line
}

// A Register identifies a value in a Function. Register 0 stands for every value that cannot
// refer to a function or to shared state, such as a number.
type Register int

// A Function is a declared function or a literal. Its control flow is reduced to the order of
// Steps; what depends on exact paths is precomputed in HeldLock, StaleWrites and LateUses.
type Function struct {
	Name          string // unique in the program
	DisplayName   string
	Parameters    []Register // a receiver is the first
	FreeVariables []Register
	RegisterCount int
	Steps         []*Step
	StaleWrites   []StaleWrite
	LateUses      []LateUse

	IsReferenced bool // another function of its package names it
	IsLoopCode   bool // it takes a Context or a connection, or is an HTTP handler
	IsHandler    bool // it takes a request or a connection, so it runs once for each
	NeedsFiber   bool // it makes a call that works only in a fiber
	TestsLoop    bool // it calls Context.OnLoop, so it has a branch for each Mode
}

// LiteralName is the DisplayName of a function literal.
const LiteralName = "func literal"

// An Op is the operation of a Step.
type Op uint8

const (
	OpUnknown     Op = iota // Results[0] is a value that is not modelled
	OpAlloc                 // Results[0] is a new variable, slice, map or channel
	OpGlobal                // Results[0] is the address of the variable Name
	OpFunction              // Results[0] is Callee, bound to the free variables or the receiver in Args
	OpCopy                  // Results[0] is any of Args
	OpField                 // Results[0] is the address of the field Index of Args[0]
	OpLoad                  // Results[0] is *Args[0]
	OpStore                 // *Args[0] = Args[1]
	OpBox                   // Results[0] is an interface that contains Args[0], whose type is Name
	OpUnbox                 // Results[0] is Args[0].(Name)
	OpCall                  // Results = Callee(Args...), or Args[0](Args[1:]...) if Callee is nil
	OpChannel               // the blocking channel operation Name, on Args[0] if it is a send
	OpSend                  // a value that has Sources[0] is sent on a channel
	OpRequestBody           // OpLoad of the Body of an http.Request, before the function assigns to it
	OpReturn                // return Args
)

// ElementIndex is the field index that stands for every element of an array, slice or map.
const ElementIndex = -1

// A Step is one operation.
type Step struct {
	Op       Op
	Args     []Register
	Results  []Register
	Index    int
	Name     string
	Advice   string // for OpChannel
	Callee   *Callee
	Methods  map[string]Method // for OpBox
	Position Position
	Sources  [][]Source // for each of Args, the values whose bytes it can share
	HeldLock string     // for OpCall, a description of a mutex that is locked on every path

	IsStruct      bool // OpLoad: the value is represented by its address
	IsOverwritten bool // OpStore: the function can assign to the same address again before it returns
	IsBound       bool // OpFunction: Args[0] is a receiver
	IsGo          bool // OpCall: it is a go statement
	IsRange       bool // OpCall: its last argument is the body of a range-over-func loop
	IsInCycle     bool // it can run more than once in a call of the Function
	IsBuffered    bool // OpAlloc: a channel whose capacity is not 0
	HasFreeSlot   bool // OpAlloc: a channel with capacity 1 or a computed capacity, as used for results
}

// A Role classifies a parameter or result of a function that can be part of an HTTP router.
type Role uint8

const (
	RoleNone       Role = iota
	RoleHandler         // an http.Handler, a router, or a handler function
	RoleMiddleware      // a func(http.Handler) http.Handler
	RoleSubrouter       // a function that adds routes to the router that it is given
)

// A Callee describes the target of a call.
type Callee struct {
	Name        string // Function.Name, if the function is in the user's module
	DisplayName string
	MethodName  string // empty unless it has a receiver
	IsAbstract  bool   // it is a method of an interface
	Contract    *contract.Contract
	Cause       *blocking.Cause
	Roles       []Role // of the receiver and the parameters; nil if all are RoleNone
	ResultRole  Role
}

// A Method is an entry in the method table of an interface value.
type Method struct {
	Callee *Callee
	Path   []int // the indexes of the embedded fields that it is promoted through
}

// A Source is a parameter or a call result that may be a view.
type Source struct {
	Step  int // index of the call in Function.Steps, or ParameterStep
	Index int // of the result or the parameter
}

// ParameterStep is the Source.Step of a parameter.
const ParameterStep = -1

// A StaleWrite is a finding if one of Calls can wait and another fiber can write the variable.
type StaleWrite struct {
	Store    int   // index in Function.Steps
	Calls    []int // the steps on a path from the read to the store
	ReadLine int
}

// A LateUse is a finding if Source is a view and one of Calls reads from the same connection.
type LateUse struct {
	Source   Source
	Calls    []int // the steps on a path from the definition to the use
	Position Position
}
