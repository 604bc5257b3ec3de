package main

import (
	"flag"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/config"
	"github.com/bartender/bartender/internal/sys"
	"github.com/bartender/bartender/sim"
	"github.com/stretchr/testify/assert"
)

var countAllSeeds = flag.Bool("all-seeds", false, "run each planted bug on all 200 seeds, instead of stopping at the first that finds it")

// A bug changes the server's system calls, as a mistake in its code would.
type bug string

const (
	noBug             bug = ""
	noFsync           bug = "no fsync"            // a commit is acknowledged after its write
	renameBeforeFsync bug = "rename before fsync" // a compacted log is synced only after its rename
)

type buggyFileSystem struct {
	sys.FileSystem
	bug     bug
	newFile sys.File // the file of a compaction, until its rename
}

func (s *buggyFileSystem) OpenFile(name string, flag int, perm fs.FileMode) (sys.File, error) {
	file, err := s.FileSystem.OpenFile(name, flag, perm)
	if err != nil || !strings.HasPrefix(name, "data/kv.log") {
		return file, err
	}
	if strings.HasSuffix(name, compactionSuffix) {
		s.newFile = file
	}
	return buggyFile{file, s}, nil
}

func (s *buggyFileSystem) Rename(oldName, newName string) error {
	err, newFile := s.FileSystem.Rename(oldName, newName), s.newFile
	s.newFile = nil
	if err == nil && newFile != nil && s.bug == renameBeforeFsync {
		return newFile.Sync()
	}
	return err
}

type buggyFile struct {
	sys.File
	fileSystem *buggyFileSystem
}

func (f buggyFile) Sync() error {
	isNewFile := f.File == f.fileSystem.newFile
	if f.fileSystem.bug == noFsync && !isNewFile || f.fileSystem.bug == renameBeforeFsync && isNewFile {
		return nil
	}
	return f.File.Sync()
}

func addDurableServer(w *sim.World, b bug) *sim.Host {
	return w.Host("server", func(c *bartender.Context) error {
		if b != noBug {
			config.Of(c).FileSystem = &buggyFileSystem{FileSystem: config.Of(c).FileSystem, bug: b}
		}
		s, err := openStore(c, "data")
		if err != nil {
			return err
		}
		s.log.minCompactionSize = 2 << 10
		l, err := fibernet.Listen(c, "tcp", ":6379")
		if err != nil {
			return err
		}
		return s.serve(l)
	})
}

// A counter is a number that one command increases and reports, or only reports.
type counter struct {
	command   []string
	increment int
	observed  *int // the highest value in any reply for its key
}

// observe sends the command on conn, and returns a description of the lost write if its reply is
// below an earlier one.
func (c counter) observe(conn *fibernet.Conn) (violation string, err error) {
	minimum := *c.observed + c.increment
	if _, err := io.WriteString(conn, encodeCommand(c.command...)); err != nil {
		return "", err
	}
	reply, err := readLastReplyLine(conn)
	if err != nil {
		return "", err
	}
	value, _ := strconv.Atoi(strings.TrimPrefix(reply, ":")) // zero for a missing key
	*c.observed = max(*c.observed, value)
	if value < minimum {
		return fmt.Sprintf("%.20q returned %q, expected at least %d", c.command, reply, minimum), nil
	}
	return "", nil
}

// findViolations injects faults while clients increment and read counters. It reports each reply
// that goes back behind an earlier one, and a server that does not recover.
func findViolations(w *sim.World, b bug, faults sim.Faults) (violations []string) {
	server := addDurableServer(w, b)
	number := new(int)
	counters := []counter{
		{[]string{"INCR", "n"}, 1, number},
		{[]string{"GET", "n"}, 0, number},
		{[]string{"LPUSH", "list", "item"}, 1, new(int)},
		{[]string{"INCR", strings.Repeat("k", 600)}, 1, new(int)}, // its records span sectors
	}
	replyCounts := make([]int, len(counters))
	for i, counter := range counters {
		w.Host(fmt.Sprint("client", i), func(c *bartender.Context) error {
			for c.Sleep(20*time.Millisecond) == nil {
				conn, err := fibernet.Dial(c, "tcp", "server:6379")
				if err != nil {
					continue
				}
				for c.Sleep(10*time.Millisecond) == nil {
					violation, err := counter.observe(conn)
					if err != nil {
						break
					} else if violation != "" {
						violations = append(violations, violation)
					}
					replyCounts[i]++
				}
				conn.Abort()
			}
			return nil
		})
	}
	w.Disturb(time.Second, faults, server)
	server.Restart()
	w.Sleep(20 * time.Millisecond) // for replies that are in flight
	clear(replyCounts)
	for start := time.Now(); slices.Contains(replyCounts, 0); w.Sleep(100 * time.Millisecond) {
		if time.Since(start) > 5*time.Second {
			server.Stop()
			return append(violations, fmt.Sprint("the server did not recover: ", server.Wait()))
		}
	}
	return violations
}

func TestInSimulationNoObservedWriteIsLost(t *testing.T) {
	sim.Explore(t, 40, func(t *testing.T, w *sim.World) {
		assert.Empty(t, findViolations(w, noBug, sim.Crashes|sim.DiskErrors|sim.Pauses))
	})
}

func TestInSimulationEachPlantedBugIsFoundInEachRangeOf40Seeds(t *testing.T) {
	for _, b := range []bug{noFsync, renameBeforeFsync} {
		for first := uint64(1); first < 5000; first += 1000 {
			var failingSeeds []uint64
			for seed := first; seed < first+40 && (failingSeeds == nil || *countAllSeeds); seed++ {
				sim.Run(t, seed, func(t *testing.T, w *sim.World) {
					if findViolations(w, b, sim.Crashes|sim.DiskErrors|sim.Pauses) != nil {
						failingSeeds = append(failingSeeds, seed)
					}
				})
			}
			t.Logf("%s: from seed %d, found by %v", b, first, failingSeeds)
			assert.NotEmpty(t, failingSeeds, "%s, from seed %d", b, first)
		}
	}
}
