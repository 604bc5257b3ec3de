package flow

import (
	"slices"

	"github.com/bartender/bartender/cmd/bartendervet/internal/blocking"
	"github.com/bartender/bartender/cmd/bartendervet/internal/contract"
	"github.com/bartender/bartender/cmd/bartendervet/internal/ir"
)

var serveHTTP = &ir.Callee{MethodName: "ServeHTTP", IsAbstract: true}

// goroutineHandlers are the standard handlers that block while goroutines of theirs do the work.
var goroutineHandlers = []string{"net/http.TimeoutHandler", "net/http/httputil.NewSingleHostReverseProxy"}

const reverseProxyType = "*net/http/httputil.ReverseProxy"

// callRouter models a function of an HTTP router or middleware library by the roles in its
// signature, and reports whether callee is one. A handler that it returns contains the handlers
// that it received; otherwise its receiver does.
func (p *program) callRouter(v invocation, callee *ir.Callee, args tuple) (results tuple, ok bool) {
	isMethod := callee.MethodName != "" && callee.Roles != nil && callee.Roles[0] == ir.RoleHandler
	var parents objectSet
	switch {
	case callee.MethodName == serveHTTP.MethodName:
		p.serve(v, slices.Concat(listRouters(args.get(0)), slices.DeleteFunc(slices.Clone(args.get(0)), isRouter)))
		return nil, true
	case isMethod:
		parents = listRouters(unbox(args.get(0)))
	case callee.Name == "net/http.Handle" || callee.Name == "net/http.HandleFunc":
		parents = p.getGlobal(defaultServeMux).content[:1]
	case callee.ResultRole == ir.RoleMiddleware:
		return tuple{{v.caller.getObject(v.getStep(), kindMiddleware, 0)}}, true
	case callee.ResultRole != ir.RoleHandler:
		return nil, false
	}
	if isMethod && callee.MethodName == "Handler" && len(args) == 1 {
		return tuple{parents}, true // gin's Engine.Handler returns the engine
	}
	router := p.getRouter(v, callee)
	for _, parent := range parents {
		p.insert(&parent.subrouters, router)
	}
	for i, role := range callee.Roles {
		switch {
		case i == 0 && isMethod:
		case role == ir.RoleHandler:
			p.insert(&router.content, listElements(args.get(i))...)
		case role == ir.RoleSubrouter:
			p.callValues(v.deriveInline(), args.get(i), tuple{{router}})
		case role == ir.RoleMiddleware && callee.ResultRole == ir.RoleHandler: // With
			p.insert(&router.middleware, listElements(args.get(i))...)
		case role == ir.RoleMiddleware: // Use
			for _, parent := range parents {
				p.insert(&parent.middleware, listElements(args.get(i))...)
			}
		}
	}
	if callee.ResultRole != ir.RoleHandler {
		return createOpaqueResults(v, callee), true
	}
	return tuple{{router}}, true
}

func isRouter(o *object) bool { return o.kind == kindRouter }

// listRouters returns the router for each of receivers. A variable, such as a zero http.ServeMux,
// has its router in a field.
func listRouters(receivers objectSet) (routers objectSet) {
	const routerField = ir.ElementIndex - 1
	for _, receiver := range receivers {
		if receiver.kind == kindVariable || receiver.kind == kindPlaceholder {
			receiver = receiver.getField(routerField)
			receiver.kind = kindRouter
		}
		if isRouter(receiver) {
			routers = append(routers, receiver)
		}
	}
	return routers
}

// getRouter returns the router that callee creates in v. A chain of middleware calls several
// functions from one step, and each needs its own.
func (p *program) getRouter(v invocation, callee *ir.Callee) *object {
	key := routerKey{v.caller, v.getStep(), callee, v.router}
	if p.routers[key] == nil {
		p.routers[key] = &object{kind: kindRouter, owner: v.caller, step: v.getStep(), callee: callee}
	}
	return p.routers[key]
}

type routerKey struct {
	caller *frame
	step   *ir.Step
	callee *ir.Callee
	parent *object // as frameKey.router
}

// createOffloader returns the result of fiberhttp.Blocking.
func (p *program) createOffloader(v invocation, handlers objectSet) *object {
	offloader := p.getRouter(v, nil)
	offloader.kind = kindOffloader
	p.insert(&offloader.content, handlers...)
	for _, handler := range slices.Concat(handlers, unbox(handlers)) {
		if !handler.isOffloaded && handler.kind != kindOffloader {
			handler.isOffloaded, p.hasChanged = true, true
		}
	}
	return offloader
}

// skipOffloaded reports whether v must not call handler. If a handler is reached both with and
// without fiberhttp.Blocking, as in a table of routes, it is unknown which path its requests take.
func (p *program) skipOffloaded(v invocation, handler *object) bool {
	if handler.isOffloaded && v.mode != contract.Goroutine && !handler.isServedDirectly {
		handler.isServedDirectly, p.hasChanged = true, true
	}
	return handler.isServedDirectly
}

// resolveDefaultMux returns handlers, or http.DefaultServeMux if they are nil.
func (p *program) resolveDefaultMux(handlers objectSet) objectSet {
	if handlers == nil {
		return p.getGlobal(defaultServeMux).content
	}
	return handlers
}

// serve passes a request to each of handlers.
func (p *program) serve(v invocation, handlers objectSet) {
	v = v.deriveInline()
	v.isRepeated = true
	for _, handler := range handlers {
		if p.skipOffloaded(v, handler) {
			continue
		}
		switch handler.kind {
		case kindFunction:
			p.callValues(v, objectSet{handler}, nil)
		case kindInterface:
			if slices.ContainsFunc(handler.content, func(o *object) bool { return p.skipOffloaded(v, o) }) {
				continue
			}
			if handler.step.Name == reverseProxyType {
				v.addEffect(effect{chain: []string{"httputil.ReverseProxy"}, advice: blocking.AdviceHandler, origin: handler.step})
			} else {
				p.callMethod(v, serveHTTP, handler, nil)
			}
		case kindOffloader, kindRouter, kindRoutes:
			p.serveWrapper(v, handler)
		}
	}
}

func (p *program) serveWrapper(v invocation, handler *object) {
	if !v.enter(handler) {
		return
	}
	switch {
	case handler.kind == kindOffloader:
		p.serve(v.deriveSpawn(contract.Goroutine), handler.content)
	case handler.kind == kindRoutes:
		p.serve(v, slices.Concat(handler.content[0].content, handler.content[0].subrouters))
	case handler.callee != nil && slices.Contains(goroutineHandlers, handler.callee.Name):
		v.addEffect(effect{chain: []string{handler.callee.DisplayName}, advice: blocking.AdviceHandler, origin: handler.step})
		p.serve(v.deriveSpawn(contract.Goroutine), handler.content)
	default:
		p.serve(v, p.applyMiddleware(v, handler))
	}
}

// applyMiddleware returns the routes of router, wrapped in its middleware.
func (p *program) applyMiddleware(v invocation, router *object) objectSet {
	if router.routes == nil {
		router.routes = &object{kind: kindRoutes, content: objectSet{router}}
	}
	handlers := objectSet{router.routes}
	v = v.deriveSpawn(contract.Unknown)
	v.router, v.active = router, nil
	for _, middleware := range slices.Backward(router.middleware) {
		handlers = p.callValues(v, objectSet{middleware}, tuple{handlers}).get(0)
	}
	return handlers
}
