package main

import (
	"bytes"
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
)

// serviceStateDirectory is the StateDirectory of the systemd unit. Tests override it.
var serviceStateDirectory = "/var/lib/barwatch"

// defaultStatePath derives the state file's name from configPath. If two configurations shared a
// state file, each would close the other's incidents and drop its notices.
//
// An existing state file in the working directory takes precedence. Otherwise the path is in
// $STATE_DIRECTORY, if that is set.
func defaultStatePath(configPath string) string {
	name := defaultConfigStateFile
	if configPath != "" {
		name = strings.TrimSuffix(filepath.Base(configPath), filepath.Ext(configPath)) + ".state"
	}
	dir, _, _ := strings.Cut(os.Getenv("STATE_DIRECTORY"), ":")
	if fileExists(name) {
		return name
	}
	return filepath.Join(dir, name)
}

// findDefaultStatePath is defaultStatePath for operator commands. Their shell lacks
// $STATE_DIRECTORY, so it also looks in serviceStateDirectory.
func findDefaultStatePath(configPath string) string {
	state := defaultStatePath(configPath)
	servicePath := filepath.Join(serviceStateDirectory, filepath.Base(state))
	if !fileExists(state) && fileExists(servicePath) {
		return servicePath
	}
	return state
}

// fileExists returns false only for ErrNotExist, so that any other error is reported when the file is opened.
func fileExists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, os.ErrNotExist)
}

// readStatePath returns the path of the state file. It reads only the key "state", so operator
// commands work without the secrets, and while the rest of the file is invalid.
func (s configSource) readStatePath() (string, error) {
	if s.displayPath == "" {
		return findDefaultStatePath(""), nil
	}
	data, err := s.readFile()
	if err != nil {
		return "", err
	}
	rawText, err := parseStateKey(data)
	if err != nil {
		return "", formatSyntaxError(s.displayPath, data, err)
	}
	state, err := new(environment).expandVariables(rawText, "state", false)
	return cmp.Or(state, findDefaultStatePath(s.displayPath)), err
}

// parseStateKey returns the value of the top-level key "state". It parses the whole file, which
// may have thousands of checks, only if parsing that key's line alone yields no value.
func parseStateKey(data []byte) (string, error) {
	if utf8.Valid(data) && !bytes.Contains(data, []byte("state")) {
		return "", nil
	}
	var topLevel struct{ State string }
	err := yaml.Unmarshal(stateLinePattern.Find(data), &topLevel)
	if err != nil || topLevel.State == "" {
		err = yaml.Unmarshal(data, &topLevel)
	}
	return topLevel.State, err
}

var stateLinePattern = regexp.MustCompile(`(?m)^\x{feff}?state:.*`)
