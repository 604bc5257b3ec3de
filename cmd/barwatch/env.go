package main

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/bartender/bartender/internal/secretname"
)

// environment expands environment variables, and records how the configuration uses each.
type environment struct {
	secrets []string
	// credentialOnly has an entry for each expanded variable, which is true if every use was as a credential.
	credentialOnly map[string]bool
}

var (
	variablePattern = regexp.MustCompile(`\$\$\{|\$\{[^}]*\}?`)

	// publicPathPattern matches the settings whose values are displayed, and so are never secrets.
	publicPathPattern = regexp.MustCompile(`^(instance|listen|state|(hosts|pass_env)\.\d+|\w+\.\d+\.(name|group|description|(depends_on|checks|groups)\.\d+))$`)

	// credentialPathPattern matches the settings that authenticate a request. An action's whole URL is a credential.
	credentialPathPattern = regexp.MustCompile(`\.(password|username|token|user|send|body|headers\..*)$|^(notify\.\d+|checks\.\d+\.remedy)\.\w+\.url$`)

	// commonValuePattern matches counts, ports and booleans, which can occur in causes by chance.
	commonValuePattern = regexp.MustCompile(`^(?i:\d{1,5}|.{1,3}|true|false)$`)
)

// expandVariables replaces ${NAME} and ${NAME:-default} from the environment, and $${ with ${.
// text is the value of the setting at path, and isText reports whether that setting is a string or
// a regular expression.
func (e *environment) expandVariables(text, path string, isText bool) (string, error) {
	var expanded strings.Builder
	end := 0
	for _, match := range variablePattern.FindAllStringIndex(text, -1) {
		expanded.WriteString(text[end:match[0]])
		end = match[1]
		ref := text[match[0]:end]
		if ref == "$${" {
			expanded.WriteString("${")
			continue
		}
		expression, closed := strings.CutSuffix(ref[2:], "}")
		if !closed {
			return "", errors.New("${ has no closing }; write $${ for a literal ${")
		}
		name, fallback, optional := strings.Cut(expression, ":-")
		value := os.Getenv(name)
		switch {
		case strings.Contains(fallback, "${"):
			return "", fmt.Errorf("the default of %s contains another variable, which is not supported", name)
		case value == "" && !optional:
			return "", fmt.Errorf("the environment variable %s is not set, or is empty", name)
		case value == "":
			value = fallback
		default:
			isCredential := credentialPathPattern.MatchString(path) || strings.HasSuffix(path, ".url") && isURLCredential(expanded.String(), value, text[end:])
			e.recordUse(name, value, isCredential, isText && !publicPathPattern.MatchString(path))
		}
		expanded.WriteString(value)
	}
	return expanded.String() + text[end:], nil
}

// isURLCredential reports whether value overlaps the userinfo or the query of the URL before+value+after.
func isURLCredential(before, value, after string) bool {
	restOfHost, _, _ := strings.Cut(after, "/")
	return strings.Contains(before+value, "?") || strings.Contains(value+restOfHost, "@")
}

func (e *environment) recordUse(name, value string, isCredential, isPrivate bool) {
	if e.credentialOnly == nil {
		e.credentialOnly = map[string]bool{}
	}
	wasCredentialOnly, used := e.credentialOnly[name]
	e.credentialOnly[name] = isCredential && (wasCredentialOnly || !used)
	if isPrivate && (isCredential || secretname.Match(name) || !commonValuePattern.MatchString(value)) {
		e.secrets = append(e.secrets, value)
	}
}

// listCredentialOnlyVariables returns the sorted names of the variables that were used only as
// credentials, without those in except.
func (e *environment) listCredentialOnlyVariables(except []string) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(e.credentialOnly)), func(name string) bool {
		return !e.credentialOnly[name] || slices.Contains(except, name)
	})
}
