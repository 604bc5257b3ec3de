package main

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberfs"
)

// These keys hold a server's own state. A client cannot use them, since they contain a space.
const (
	startKey    = "latest start" // its version is below every version assigned since the start
	promotedKey = "backup promoted"
)

// versionsPerStart is added to the version at each start. The primary may have sent versions to
// the backup that its own log lacks, and must not use them again.
const versionsPerStart = 1 << 40

// A table stores the newest value of each key. Each write has a version, since a write that
// timed out can still arrive after a later one.
//
// Its log has a line for each write: a checksum, the version, and the quoted key and value.
type table struct {
	entries       map[string]entry
	latestVersion uint64
	log           *fiberfs.File
	ackUnsynced   bool
}

type entry struct {
	version uint64
	value   string
}

// openTable loads the log, and rewrites it without superseded lines and those that a crash tore.
func openTable(c *bartender.Context, options options) (*table, error) {
	if err := fiberfs.MkdirAll(c, options.directory, 0o700); err != nil {
		return nil, err
	}
	name := filepath.Join(options.directory, "log")
	content, err := fiberfs.ReadFile(c, name)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	t := &table{entries: map[string]entry{}, ackUnsynced: options.ackUnsynced}
	for line := range strings.Lines(string(content)) {
		if version, key, value, ok := parseLine(line); ok {
			t.applyValue(version, key, value)
		} else {
			c.Logger().Warn("skipping a damaged line of the log", "bytes", len(line))
		}
	}
	t.applyValue(t.latestVersion+versionsPerStart, startKey, "")
	content = nil
	for _, key := range slices.Sorted(maps.Keys(t.entries)) {
		content = append(content, formatLine(t.entries[key].version, key, t.entries[key].value)...)
	}
	if err := fiberfs.ReplaceFile(c, name, content, 0o600); err != nil {
		return nil, err
	}
	t.log, err = fiberfs.OpenFile(c, name, os.O_WRONLY|os.O_APPEND, 0)
	return t, err
}

func formatLine(version uint64, key, value string) []byte {
	fields := fmt.Appendf(nil, "%d %q %q\n", version, key, value)
	return fmt.Appendf(nil, "%d %s", crc32.ChecksumIEEE(fields), fields)
}

func parseLine(line string) (version uint64, key, value string, ok bool) {
	var checksum uint32
	_, err := fmt.Sscanf(line, "%d %d %q %q", &checksum, &version, &key, &value)
	return version, key, value, err == nil && string(formatLine(version, key, value)) == line
}

func (t *table) nextVersion() uint64 {
	t.latestVersion++
	return t.latestVersion
}

func (t *table) applyValue(version uint64, key, value string) {
	t.latestVersion = max(t.latestVersion, version)
	if version > t.entries[key].version {
		t.entries[key] = entry{version, value}
	}
}

func (t *table) queueValue(version uint64, key, value string) error {
	t.latestVersion = max(t.latestVersion, version)
	return t.log.Queue(formatLine(version, key, value))
}

// putValue makes a write durable, and then visible. Concurrent calls share one fsync. After a
// disk error it fails until the server is restarted.
func (t *table) putValue(version uint64, key, value string) error {
	if err := t.queueValue(version, key, value); err != nil {
		return err
	}
	commit := t.log.Sync
	if t.ackUnsynced {
		commit = t.log.Flush // the bug: this survives the end of the process, but not a power failure
	}
	if err := commit(); err != nil {
		return err
	}
	t.applyValue(version, key, value)
	return nil
}

// hasClientData reports whether t has a key other than startKey.
func (t *table) hasClientData() bool { return len(t.entries) > 1 }

func (t *table) getReply(key string) string {
	if e, ok := t.entries[key]; ok {
		return "VALUE " + e.value
	}
	return "NONE"
}
