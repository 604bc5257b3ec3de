package main

import (
	"bytes"
	"fmt"
	"io"
	"regexp"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
)

// parseSingleDocument returns the root node of a YAML file, which must contain exactly one document.
func parseSingleDocument(name string, data []byte) (*yaml.Node, error) {
	var content *yaml.Node
	documents := yaml.NewDecoder(bytes.NewReader(data))
	for {
		var document yaml.Node
		err := documents.Decode(&document)
		switch {
		case err == io.EOF && content == nil:
			return nil, fmt.Errorf("%s: the file is empty", name)
		case err == io.EOF:
			return content, nil
		case err != nil:
			return nil, formatSyntaxError(name, data, err)
		case content == nil:
			content = document.Content[0]
		case !isNull(document.Content[0]):
			return nil, fmt.Errorf("%s:%d: a second document; the file must contain only one", name, document.Line)
		}
	}
}

// syntaxHints describe syntax errors that are invisible or look harmless. One applies if a line
// matches linePattern and the yaml package's error matches errorPattern.
var syntaxHints = []struct {
	linePattern, errorPattern *regexp.Regexp
	cause                     string
}{
	{regexp.MustCompile(`^[ -]*\t`), regexp.MustCompile(`tab character|cannot start any token`), "this line is indented with a tab; YAML needs spaces"},
	{regexp.MustCompile(`^[ -]*(\w+:)?\x{a0}`), regexp.MustCompile(``), "this line has a no-break space, as text copied from a web page does; YAML needs plain spaces"},
	{regexp.MustCompile("^```"), regexp.MustCompile(`cannot start any token|expected ':'`), "this line is a Markdown fence; remove it"},
}

var yamlErrorPattern = regexp.MustCompile(`^yaml: line (\d+): (.*)`)

// formatSyntaxError converts an error of the yaml package to the form "name:line: cause". That
// package reports no line for an encoding error, and often only an approximate line for others.
func formatSyntaxError(name string, data []byte, err error) error {
	for i, line := range bytes.Split(data, []byte("\n")) {
		if strings.Contains(err.Error(), "UTF-8") && !utf8.Valid(line) {
			return fmt.Errorf("%s:%d: not valid UTF-8; save the file in that encoding", name, i+1)
		}
		for _, hint := range syntaxHints {
			if hint.linePattern.Match(line) && hint.errorPattern.MatchString(err.Error()) {
				return fmt.Errorf("%s:%d: %s", name, i+1, hint.cause)
			}
		}
	}
	m := yamlErrorPattern.FindStringSubmatch(err.Error())
	if m == nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	line, message := m[1], m[2]
	if strings.Contains(message, "expected ','") && bytes.Contains(data, []byte("${")) {
		message += "; inside {} or [], ${NAME} needs quotes"
	}
	return fmt.Errorf("%s:%s: not valid YAML, here or just below: %s", name, line, message)
}
