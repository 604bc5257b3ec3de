package fiberhttp

import (
	"io"
	"net"
	"os"
	"reflect"
	"slices"
	"strings"
	"unsafe"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
)

// isBlockingBody reports whether body is or wraps a reader that is known to block its thread. Any
// other body is read on the loop, because it may use the loop's state.
func isBlockingBody(body io.Reader) bool {
	var search sourceSearch
	return search.findBlockingSource(reflect.ValueOf(body))
}

// A sourceSearch looks under wrappers such as io.MultiReader and gzip.Reader by reflection,
// because they have no Unwrap method.
type sourceSearch struct {
	visited map[reference]bool // readers may refer to each other
}

// A reference identifies the target of a pointer or a slice.
type reference struct {
	valueType reflect.Type
	address   unsafe.Pointer
}

func (s *sourceSearch) findBlockingSource(v reflect.Value) bool {
	switch v.Kind() {
	case reflect.Interface:
		return s.findBlockingSource(v.Elem())
	case reflect.Pointer:
		return s.markVisited(v) && s.findBlockingSource(v.Elem())
	case reflect.Slice:
		if !mayLeadToSource(v.Type()) || !s.markVisited(v) {
			return false
		}
		for i := range v.Len() {
			if s.findBlockingSource(v.Index(i)) {
				return true
			}
		}
	case reflect.Struct:
		return isBlockingSource(v.Type()) || !isLoopAware(v.Type()) && s.searchFields(v)
	}
	return false
}

func (s *sourceSearch) searchFields(v reflect.Value) bool {
	for i := range v.NumField() {
		if field := v.Field(i); mayLeadToSource(field.Type()) && s.findBlockingSource(field) {
			return true
		}
	}
	return false
}

// markVisited reports whether v is a pointer or slice that the search has not seen before.
func (s *sourceSearch) markVisited(v reflect.Value) bool {
	key := reference{v.Type(), v.UnsafePointer()}
	if s.visited[key] {
		return false
	}
	if s.visited == nil {
		s.visited = map[reference]bool{}
	}
	s.visited[key] = true
	return true
}

// mayLeadToSource reports whether the search follows a field of type t. It follows readers, and
// parsers such as multipart.Reader and bufio.Scanner. Other goroutines may be writing other fields.
func mayLeadToSource(t reflect.Type) bool {
	if t.Kind() == reflect.Slice {
		t = t.Elem()
	}
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	reader := reflect.TypeFor[io.Reader]()
	return t.Implements(reader) || t.Kind() == reflect.Struct &&
		(reflect.PointerTo(t).Implements(reader) || t.Name() == "Reader" || t.Name() == "Decoder" || t.Name() == "Scanner")
}

var blockingSources = []reflect.Type{
	reflect.TypeFor[io.PipeReader](), reflect.TypeFor[os.File](), reflect.TypeFor[net.TCPConn](), reflect.TypeFor[net.UnixConn](),
}

func isBlockingSource(t reflect.Type) bool {
	switch t.String() {
	case "net.pipe", "http.bodyEOFSignal", "http.connReader": // net.Pipe, and the HTTP/1 bodies of net/http
		return true
	}
	return slices.Contains(blockingSources, t) || strings.HasSuffix(t.PkgPath(), "/http2")
}

// isLoopAware reports whether the struct type t is written for fibers, so that it does not block
// whatever it wraps.
func isLoopAware(t reflect.Type) bool {
	for field := range t.Fields() {
		if field.Type == reflect.TypeFor[*bartender.Context]() {
			return true
		}
	}
	return t == reflect.TypeFor[requestBody]() || t == reflect.TypeFor[fibernet.Conn]()
}
