package main

import (
	"cmp"
	"encoding"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/bartender/bartender/monitor"
	"github.com/bartender/bartender/monitor/probe"
)

const (
	maxReportedErrors = 20        // per file
	maxValues         = 5_000_000 // per file, after alias expansion
)

// decoder fills Go values from YAML nodes. Unlike yaml.Decoder, it expands environment variables,
// selects the type of a probe or an action by its key, and records the line of each path, so that
// the monitor's validation errors have line numbers too.
type decoder struct {
	fileName   string
	lines      map[string]int // by path, such as "checks.2.every"
	env        environment
	valueCount int
	errs       []error
}

func (d *decoder) addErrorf(path, format string, args ...any) {
	line := d.lines[path]
	for parentPath := path; line == 0 && parentPath != ""; line = d.lines[parentPath] {
		parentPath = parentPath[:max(strings.LastIndexByte(parentPath, '.'), 0)]
	}
	key := lastKeyPattern.FindStringSubmatch("." + path)[1]
	d.errs = append(d.errs, fmt.Errorf("%s:%d: %s: %s", d.fileName, max(line, 1), cmp.Or(key, "the file"), fmt.Sprintf(format, args...)))
}

var lastKeyPattern = regexp.MustCompile(`\.([^.]*?)(\.\d+)*$`)

func (d *decoder) joinErrors() error {
	if omittedCount := len(d.errs) - maxReportedErrors; omittedCount > 0 {
		return errors.Join(append(d.errs[:maxReportedErrors], fmt.Errorf("and %d more", omittedCount))...)
	}
	return errors.Join(d.errs...)
}

func isNull(n *yaml.Node) bool { return n.ShortTag() == "!!null" }

// hasCustomTag reports whether n began with an unquoted word such as !secret, which is not part of n.Value.
func hasCustomTag(n *yaml.Node) bool {
	return strings.HasPrefix(n.Tag, "!") && !strings.HasPrefix(n.Tag, "!!")
}

// countValue enforces maxValues, which bounds the expansion of nested or recursive aliases.
func (d *decoder) countValue() {
	d.valueCount++
	if d.valueCount == maxValues {
		d.addErrorf("", "more than %d values", maxValues)
	}
}

func (d *decoder) exceedsValueLimit() bool { return d.valueCount >= maxValues }

func (d *decoder) decodeValue(n *yaml.Node, v reflect.Value, path string) {
	if d.lines[path] == 0 {
		d.lines[path] = n.Line
	}
	n = cmp.Or(n.Alias, n)
	if assertionPathPattern.MatchString(path) {
		n = d.normalizeAssertion(n, path)
	}
	if hasCustomTag(n) {
		d.addErrorf(path, "YAML reads %s as a tag; put quotes around text that begins with !", n.Tag)
		return
	}
	// Reject null for a string. Decoded as "", "contains: #ok" would match every body, and [ls, ~]
	// would lose its argument.
	if isNull(n) && v.Kind() == reflect.String {
		d.addErrorf(path, "a value is missing; put quotes around ~, null, or text that begins with #")
	}
	d.countValue()
	if isNull(n) || d.exceedsValueLimit() {
		return
	}
	if v.Kind() == reflect.Pointer {
		v.Set(reflect.New(v.Type().Elem()))
		v = v.Elem()
	}
	_, isText := v.Addr().Interface().(encoding.TextUnmarshaler)
	switch kind := v.Kind(); {
	case kind == reflect.Slice:
		items := n.Content
		if n.Kind != yaml.SequenceNode { // a list of one needs no brackets
			items = []*yaml.Node{n}
		}
		if v.Type() == reflect.TypeFor[[]probe.StatusRange]() {
			items = splitStatusItems(items)
		}
		v.Set(reflect.MakeSlice(v.Type(), len(items), len(items)))
		for i, item := range items {
			d.decodeValue(item, v.Index(i), path+"."+strconv.Itoa(i))
		}
	case kind == reflect.Map:
		v.Set(reflect.MakeMap(v.Type()))
		d.visitPairs(n, path, func(key string, value *yaml.Node, path string) {
			item := reflect.New(v.Type().Elem()).Elem()
			d.decodeValue(value, item, path)
			v.SetMapIndex(reflect.ValueOf(key), item)
		})
	case kind == reflect.Struct && !isText && n.Kind == yaml.ScalarNode && shorthandKeys[v.Type()] != "":
		key := shorthandKeys[v.Type()]
		d.decodeValue(n, v.Field(lookupFields(v.Type())[key].index), path+"."+key)
	case kind == reflect.Struct && !isText:
		d.decodeStruct(n, v, path)
	case n.Kind != yaml.ScalarNode:
		d.addErrorf(path, "expected a single value")
	default:
		d.decodeScalar(n.Value, v, path)
	}
}

// splitStatusItems splits scalars such as "200, 204" at commas, and drops "0", which means the default.
func splitStatusItems(items []*yaml.Node) (split []*yaml.Node) {
	for _, item := range items {
		if item.Kind != yaml.ScalarNode {
			split = append(split, item)
			continue
		}
		for part := range strings.SplitSeq(item.Value, ",") {
			if part != "0" {
				split = append(split, &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: part, Line: item.Line})
			}
		}
	}
	return split
}

// visitPairs calls visit for each key of mapping n, and then for each key merged with << that n does not define.
func (d *decoder) visitPairs(n *yaml.Node, path string, visit func(key string, value *yaml.Node, path string)) {
	seen := map[string]*yaml.Node{} // the mapping that defines each key
	for queue := []*yaml.Node{n}; len(queue) > 0 && !d.exceedsValueLimit(); queue = queue[1:] {
		d.countValue()
		n := cmp.Or(queue[0].Alias, queue[0])
		if n.Kind != yaml.MappingNode {
			d.addErrorf(path, "expected keys and values, as in {key: value}")
			continue
		}
		for pair := range slices.Chunk(n.Content, 2) {
			key, value := pair[0].Value, pair[1]
			childPath := strings.TrimPrefix(path+"."+key, ".")
			switch {
			case key == "<<" && value.Kind == yaml.SequenceNode:
				queue = append(queue, value.Content...)
			case key == "<<":
				queue = append(queue, value)
			case seen[key] == n:
				d.lines[childPath] = pair[0].Line
				d.addErrorf(childPath, "duplicate key")
			case seen[key] == nil:
				seen[key], d.lines[childPath] = n, pair[0].Line
				visit(key, value, childPath)
			}
		}
	}
}

func (d *decoder) decodeStruct(n *yaml.Node, v reflect.Value, path string) {
	fields, previousErrorCount := lookupFields(v.Type()), len(d.errs)
	d.visitPairs(n, path, func(key string, value *yaml.Node, childPath string) {
		switch f, known := fields[key]; {
		case path == "" && strings.HasPrefix(key, "x-"): // extension keys are ignored, and can define anchors
		case !known:
			d.addErrorf(childPath, "unknown key; %s", suggestKey(key, slices.Sorted(maps.Keys(fields))))
		case !v.Field(f.index).IsZero():
			d.addErrorf(childPath, "this entry already has a kind; is a - missing?")
		default:
			item := reflect.New(f.typ).Elem()
			d.decodeValue(value, item, childPath)
			v.Field(f.index).Set(item)
		}
	})
	for f, value := range v.Fields() {
		if implementations[f.Type] != nil && value.IsNil() && len(d.errs) == previousErrorCount {
			var names []string
			for _, kind := range implementations[f.Type] {
				names = append(names, strings.ToLower(kind.Name()))
			}
			d.addErrorf(path, "this entry needs one of %s", strings.Join(names, ", "))
		}
	}
}

// decodeScalar expands rawText and parses it into v. Errors quote rawText, never the expanded
// text, which may be secret.
func (d *decoder) decodeScalar(rawText string, v reflect.Value, path string) {
	isText := v.Kind() == reflect.String || v.Type() == reflect.TypeFor[regexp.Regexp]()
	text, err := d.env.expandVariables(rawText, path, isText)
	if err != nil {
		d.addErrorf(path, "%v", err)
		return
	}
	switch p := v.Addr().Interface().(type) {
	case *string:
		*p = text
	case *time.Duration:
		*p, err = monitor.ParseDuration(text)
	case *int:
		*p, err = strconv.Atoi(text)
		err = replaceError(err, "is not an integer")
	case *float64:
		*p, err = strconv.ParseFloat(strings.TrimSpace(strings.TrimSuffix(text, "%")), 64)
		err = replaceError(err, "is not a number")
	case *bool:
		err = replaceError((&yaml.Node{Kind: yaml.ScalarNode, Value: text}).Decode(p), "is not true or false")
	case encoding.TextUnmarshaler:
		err = p.UnmarshalText([]byte(text))
		if err != nil && rawText == text {
			d.addErrorf(path, "%v", err)
			return
		}
		err = replaceError(err, "does not expand to a valid value")
	}
	if err != nil {
		d.addErrorf(path, "%q %v", rawText, err)
	}
}

// replaceError returns an error with the given text, or nil if err is nil.
func replaceError(err error, text string) error {
	if err == nil {
		return nil
	}
	return errors.New(text)
}
