package flow

import (
	"slices"

	"github.com/bartender/bartender/cmd/bartendervet/internal/ir"
)

type objectKind uint8

const (
	kindUnknown     objectKind = iota // any value; nothing is concluded from it
	kindVariable                      // a variable, field, element, slice, map or channel
	kindPlaceholder                   // an argument of an entry function, or memory reachable from one
	kindFunction                      // callee, with bindings
	kindInterface                     // an interface value; step has its type and methods
	kindOpaque                        // the result of callee, which is outside the user's module
	kindRequestBody                   // the Body of a request that a server has passed to a handler
	kindRouter                        // a handler of another module that calls the handlers in content
	kindRoutes                        // the handler that a router passes to its last middleware
	kindMiddleware                    // a middleware of another module, which passes requests on
	kindOffloader                     // a handler that runs the handlers in content on a goroutine
)

// An object stands for all the values that one step creates in one frame. A pointer and a struct
// are both represented by the object of the variable.
type object struct {
	kind             objectKind
	owner            *frame // that created it; nil for a global variable
	step             *ir.Step
	callee           *ir.Callee
	bindings         []*objectSet // of a function: its free variables, or its receiver
	content          objectSet
	fields           map[int]*object
	isCreatedInCycle bool // it, or the variable that it is a part of
	depth            int  // the number of field selections from a whole variable

	middleware       objectSet // of a router, in the order of registration
	subrouters       objectSet
	routes           *object // of a router
	isOffloaded      bool    // it is an argument of fiberhttp.Blocking
	isServedDirectly bool    // it isOffloaded, but is also served without Blocking
}

// An objectSet contains the objects that a value can be, in the order of insertion. It only grows.
type objectSet []*object

// matchAll reports whether s is not empty and every object in it satisfies predicate.
func (s objectSet) matchAll(predicate func(*object) bool) bool {
	return len(s) > 0 && !slices.ContainsFunc(s, func(o *object) bool { return !predicate(o) })
}

// maxFieldDepth bounds the objects for a recursive type.
const maxFieldDepth = 5

// insert adds objects to set.
func (p *program) insert(set *objectSet, objects ...*object) {
	for i, o := range objects {
		// A step usually yields the same objects in the same order as in the previous pass.
		if (i >= len(*set) || (*set)[i] != o) && !slices.Contains(*set, o) {
			*set = append(*set, o)
			p.hasChanged = true
		}
	}
}

// listAliases returns objects and, transitively, the structs that were copied into them.
func listAliases(objects objectSet) objectSet {
	aliases := slices.Clone(objects)
	for i := 0; i < len(aliases); i++ {
		if aliases[i].kind != kindVariable {
			continue
		}
		for _, copied := range aliases[i].content {
			if !slices.Contains(aliases, copied) {
				aliases = append(aliases, copied)
			}
		}
	}
	return aliases
}

// selectField returns the addresses of the field index in containers.
func (p *program) selectField(containers objectSet, index int) (addresses objectSet) {
	for _, container := range listAliases(containers) {
		switch {
		case container.kind == kindRouter: // such as the RouterGroup in a gin.Engine
			addresses = append(addresses, container)
		case container.kind == kindUnknown || container.depth == maxFieldDepth:
			addresses = append(addresses, p.unknown)
		default:
			addresses = append(addresses, container.getField(index))
		}
	}
	return addresses
}

func (o *object) getField(index int) *object {
	if o.fields[index] == nil {
		if o.fields == nil {
			o.fields = map[int]*object{}
		}
		field := &object{kind: kindVariable, owner: o.owner, depth: o.depth + 1, isCreatedInCycle: o.isCreatedInCycle}
		if o.kind != kindVariable {
			field.kind = kindPlaceholder // its initial value was stored by code that is not analyzed
		}
		o.fields[index] = field
	}
	return o.fields[index]
}

// load returns the values at addresses.
func (p *program) load(addresses objectSet) (values objectSet) {
	for _, address := range addresses {
		if address.kind == kindVariable || address.kind == kindPlaceholder {
			values = append(values, address.content...)
		}
		if address.kind != kindVariable {
			values = append(values, address)
		}
	}
	return values
}

// unbox replaces each interface value in objects with its content.
func unbox(objects objectSet) (values objectSet) {
	for _, o := range objects {
		if o.kind == kindInterface {
			values = append(values, o.content...)
		} else {
			values = append(values, o)
		}
	}
	return values
}

// listElements returns values, with each slice replaced by its elements.
func listElements(values objectSet) (elements objectSet) {
	for _, o := range values {
		if element := o.fields[ir.ElementIndex]; element != nil {
			elements = append(elements, element.content...)
		} else {
			elements = append(elements, o)
		}
	}
	return elements
}
