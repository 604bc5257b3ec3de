package probe

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/big"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// assertion is a comparison that one value in a JSON body must satisfy.
type assertion struct{ operator, operand string }

func parseAssertion(text string) assertion {
	for _, operator := range []string{"==", "!=", "<=", ">=", "<", ">"} {
		if operand, ok := strings.CutPrefix(text, operator); ok {
			return assertion{operator, strings.TrimSpace(operand)}
		}
	}
	return assertion{"==", text}
}

func (a assertion) isOrdering() bool { return a.operator != "==" && a.operator != "!=" }

// parseNumber parses text with enough precision for 64-bit IDs, in any spelling that YAML has, such
// as 0x1F or 1_000. It returns nil if text is not a finite number.
func parseNumber(text string) *big.Float {
	if len(text) > 100 {
		return nil
	}
	n, _, err := big.ParseFloat(text, 0, 128, big.ToNearestEven)
	if err != nil || n.IsInf() {
		return nil
	}
	return n
}

// yamlLiterals maps YAML's other spellings of the JSON literals, in lower case, to those literals.
var yamlLiterals = map[string]string{"yes": "true", "on": "true", "no": "false", "off": "false", "~": "null"}

// literal returns the operand as JSON spells true, false and null.
func (a assertion) literal() string {
	lower := strings.ToLower(a.operand)
	return cmp.Or(yamlLiterals[lower], lower)
}

// equals reports whether value equals the operand, which is read as a value of the same JSON type.
func (a assertion) equals(value gjson.Result) bool {
	switch value.Type {
	case gjson.String: // never compared as a number: the version "1.10" does not equal 1.1
		return a.operand == value.Str || a.operand == `"`+value.Str+`"` || a.operand == "'"+value.Str+"'"
	case gjson.Number:
		actual, expected := parseNumber(value.Raw), parseNumber(a.operand)
		return actual != nil && expected != nil && actual.Cmp(expected) == 0
	case gjson.JSON:
		return gjson.Valid(a.operand) && reflect.DeepEqual(value.Value(), gjson.Parse(a.operand).Value())
	}
	return value.Raw == a.literal()
}

// hasScalarOperand reports whether the operand could never equal an array or an object, nor
// usefully differ from one. null is not such an operand.
func (a assertion) hasScalarOperand() bool {
	isComposite := gjson.Valid(a.operand) && gjson.Parse(a.operand).Type == gjson.JSON
	return !isComposite && a.literal() != "null"
}

func (a assertion) isSatisfiedBy(value gjson.Result) bool {
	switch {
	case value.IsArray() && a.hasScalarOperand():
		elements := value.Array()
		return (len(elements) > 0 || a.operator == "!=") && a.isSatisfiedByAll(elements)
	case value.IsObject() && a.hasScalarOperand():
		return false
	case !a.isOrdering():
		return a.equals(value) == (a.operator == "==")
	}
	actual, expected := parseNumber(cmp.Or(value.Str, value.Raw)), parseNumber(a.operand)
	if actual == nil || expected == nil {
		return false
	}
	comparison := actual.Cmp(expected)
	return comparison < 0 && a.operator[0] == '<' || comparison > 0 && a.operator[0] == '>' || comparison == 0 && strings.HasSuffix(a.operator, "=")
}

func (a assertion) isSatisfiedByAll(values []gjson.Result) bool {
	return !slices.ContainsFunc(values, func(value gjson.Result) bool { return !a.isSatisfiedBy(value) })
}

func validateJSON(assertions map[string]string) error {
	for path, text := range assertions {
		if path == "" {
			return errors.New("json: a path is empty")
		}
		if a := parseAssertion(text); a.isOrdering() && parseNumber(a.operand) == nil {
			return fmt.Errorf("json: %s: %s needs a number after it", path, a.operator)
		}
	}
	return nil
}

var arrayIndexPattern = regexp.MustCompile(`\[(\d+)\]`)

// toGJSONPath converts a simple JSONPath, such as $.items[0].name, to GJSON syntax. A GJSON path is unchanged.
func toGJSONPath(path string) string {
	path = arrayIndexPattern.ReplaceAllString(strings.ReplaceAll(path, "[*]", ".#"), ".$1")
	if path == "$" {
		return "@this"
	}
	return strings.TrimPrefix(strings.TrimPrefix(path, "$."), ".")
}

// projectionPattern matches a path that selects one value from each element of an array, such as
// a.#.b or a.#(filter)#.b. Its groups are the array's path, the filter, and the path in each element.
var projectionPattern = regexp.MustCompile(`^([^#]*\.)?#(\(.*?\)#)?\.([^|@]*)$`)

// selectElements returns the value at path in each element that path projects, at any depth. Unlike
// GJSON, it also counts the elements that lack the value.
func selectElements(parent gjson.Result, path string) (values []gjson.Result, missingCount int) {
	match := projectionPattern.FindStringSubmatch(path)
	arrayPath := path
	if match != nil && match[2] != "" {
		arrayPath = match[1] + "#" + match[2]
	} else if match != nil {
		arrayPath = cmp.Or(strings.TrimSuffix(match[1], "."), "@this")
	}
	value := parent.Get(arrayPath)
	switch {
	case !value.Exists():
		return nil, 1
	case match == nil:
		return []gjson.Result{value}, 0
	}
	for _, element := range value.Array() {
		elementValues, elementMissingCount := selectElements(element, match[3])
		values, missingCount = append(values, elementValues...), missingCount+elementMissingCount
	}
	return values, missingCount
}

// checkJSON returns an error for the first assertion that body fails.
func checkJSON(assertions map[string]string, body []byte) error {
	if len(assertions) > 0 && !json.Valid(body) {
		return errors.New("the body is not JSON")
	}
	for _, path := range slices.Sorted(maps.Keys(assertions)) {
		a, gjsonPath := parseAssertion(assertions[path]), toGJSONPath(path)
		value := gjson.GetBytes(body, gjsonPath)
		if !value.Exists() {
			return fmt.Errorf("the JSON has no %s", path)
		}
		satisfied := a.isSatisfiedBy(value)
		if projectionPattern.MatchString(gjsonPath) && !strings.HasPrefix(a.operand, "[") {
			elements, missingCount := selectElements(gjson.ParseBytes(body), gjsonPath)
			if missingCount > 0 || len(elements) == 0 {
				return fmt.Errorf("the JSON has %s for %d of %d elements", path, len(elements), len(elements)+missingCount)
			}
			satisfied = a.isSatisfiedByAll(elements)
		}
		if satisfied {
			continue
		}
		expected := strings.TrimPrefix(a.operator+" ", "== ") + cmp.Or(a.operand, `""`)
		if value.Type == gjson.String || value.Type == gjson.JSON { // Strings may contain private data, so the value is not quoted.
			return fmt.Errorf("%s in the JSON is not as expected: %s", path, expected)
		}
		return fmt.Errorf("%s in the JSON is %s, expected %s", path, value.Raw, expected)
	}
	return nil
}
