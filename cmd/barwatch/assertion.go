package main

import (
	"encoding/json"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"
)

// assertionPathPattern matches the path of a value of probe.HTTP.JSON.
var assertionPathPattern = regexp.MustCompile(`^checks\.\d+\.http\.json\.`)

// normalizeAssertion converts an unquoted null, list or "!= VALUE" to the string that probe.HTTP.JSON expects.
func (d *decoder) normalizeAssertion(n *yaml.Node, path string) *yaml.Node {
	text := n.Value
	switch {
	case n.Kind == yaml.MappingNode && len(n.Content) > 0:
		d.addErrorf(path, "expected a value or a list; write a nested key as a path, such as db.status")
	case n.Kind != yaml.ScalarNode:
		var err error
		if text, err = convertToJSON(n); err != nil {
			d.addErrorf(path, "%v", err)
		}
	case isNull(n) && n.Value != "":
		text = "null"
	case !strings.HasPrefix(n.Tag, "!="):
		return n
	}
	if strings.HasPrefix(n.Tag, "!=") { // YAML reads the operator as a tag.
		text = strings.TrimSpace(n.Tag + " " + text)
	}
	return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: text, Line: n.Line}
}

func convertToJSON(n *yaml.Node) (string, error) {
	retagTimestamps(n)
	var value any
	if err := n.Decode(&value); err != nil {
		return "", err
	}
	data, err := json.Marshal(value)
	return string(data), err
}

// retagTimestamps makes the dates in n decode as strings, which keeps their spelling.
func retagTimestamps(n *yaml.Node) {
	if n.Tag == "!!timestamp" {
		n.Tag = "!!str"
	}
	for _, child := range n.Content {
		retagTimestamps(child)
	}
}
