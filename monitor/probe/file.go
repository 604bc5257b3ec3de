package probe

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/bartender/bartender/monitor"
)

// maxClockSkew is how far the clock of a file server may be ahead of this machine's.
const maxClockSkew = 5 * time.Minute

// File is Critical if a file is missing, too old, too small or too large. With MaxAge, a
// modification time more than five minutes in the future is Critical too.
type File struct {
	Path             string
	MaxAge           time.Duration // since the last modification; 0 means no limit
	MinSize, MaxSize Size          // 0 means no limit
}

// Validate checks Path and the limits. A missing file is not a configuration error; Check reports it.
func (f File) Validate() error {
	switch {
	case f.Path == "":
		return errors.New("path is required")
	case f.MaxAge < 0 || f.MinSize < 0 || f.MaxSize < 0:
		return fmt.Errorf("max_age (%v), min_size (%v) and max_size (%v) must not be negative", f.MaxAge, f.MinSize, f.MaxSize)
	case f.MaxSize > 0 && f.MinSize > f.MaxSize:
		return fmt.Errorf("min_size (%v) is above max_size (%v)", f.MinSize, f.MaxSize)
	}
	return nil
}

// Check calls os.Stat on Path, which follows symbolic links, and applies the limits.
func (f File) Check(context.Context) monitor.Result {
	info, err := os.Stat(f.Path)
	if err != nil {
		return monitor.Failed(err)
	}
	age, size := time.Since(info.ModTime()), Size(info.Size())
	switch {
	case info.IsDir() && f.MinSize+f.MaxSize > 0:
		return monitor.Critical.Resultf("%s is a directory; min_size and max_size apply only to files", f.Path)
	case f.MaxAge > 0 && age > f.MaxAge:
		return monitor.Critical.Resultf("modified %s ago; the limit is %s", monitor.Age(age), monitor.Age(f.MaxAge))
	case f.MaxAge > 0 && age < -maxClockSkew:
		return monitor.Critical.Resultf("the modification time is %s in the future, so the age is unknown", monitor.Age(-age))
	case size < f.MinSize:
		return monitor.Critical.Resultf("%v; min_size is %v", size, f.MinSize)
	case f.MaxSize > 0 && size > f.MaxSize:
		return monitor.Critical.Resultf("%v; max_size is %v", size, f.MaxSize)
	}
	return monitor.OK.Resultf("%v, modified %s ago", size, monitor.Age(max(age, 0)))
}

// Size is a number of bytes.
type Size int64

var sizePattern = regexp.MustCompile(`^(\d+(?:\.\d+)?) *(?:([kmgt])(i?)b|b|bytes?)?$`)

// UnmarshalText parses "512", "10 kB" or "1.5GiB". A kB is 1,000 bytes, and a KiB 1,024.
func (s *Size) UnmarshalText(text []byte) error {
	m := sizePattern.FindStringSubmatch(strings.ToLower(string(text)))
	if m == nil {
		return fmt.Errorf("%q is not a size, such as 512, 10kB, 20MB or 1.5GiB", text)
	}
	n, _ := strconv.ParseFloat(m[1], 64)
	base := 1000.0
	if m[3] != "" {
		base = 1024
	}
	if prefix := m[2]; prefix != "" {
		n *= math.Pow(base, float64(1+strings.Index("kmgt", prefix)))
	}
	if n >= math.MaxInt64 {
		return fmt.Errorf("%q is too large", text)
	}
	*s = Size(math.Round(n))
	return nil
}

// String formats s with four significant digits and a decimal unit (kB, MB, GB or TB).
func (s Size) String() string {
	n, unit := float64(s), "B"
	for _, nextUnit := range []string{"kB", "MB", "GB", "TB"} {
		if n >= 1000 {
			n, unit = n/1000, nextUnit
		}
	}
	return fmt.Sprintf("%.4g %s", n, unit)
}
