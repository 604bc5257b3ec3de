package probe

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/bartender/bartender/monitor"
)

// procDirectory is the mount point of procfs. Tests override it.
var procDirectory = "/proc"

// thresholds are the values at or above which a measurement is Warning and Critical.
type thresholds struct{ warning, critical float64 }

// newThresholds replaces a zero warning or critical with its default, clamped so that warning <= critical.
func newThresholds(warning, critical float64, defaults thresholds) thresholds {
	critical = cmp.Or(critical, max(defaults.critical, warning))
	return thresholds{cmp.Or(warning, min(defaults.warning, critical)), critical}
}

func (t thresholds) validate(maximum float64) error {
	if !(0 < t.warning && t.warning <= t.critical && t.critical <= maximum) {
		return fmt.Errorf("warning (%v) and critical (%v) must satisfy 0 < warning <= critical <= %v", t.warning, t.critical, maximum)
	}
	return nil
}

func (t thresholds) classify(value float64) monitor.Level {
	switch {
	case value >= t.critical:
		return monitor.Critical
	case value >= t.warning:
		return monitor.Warning
	}
	return monitor.OK
}

// wrapUnsupported wraps errors.ErrUnsupported with the text of err. It returns nil if err is nil.
func wrapUnsupported(err error) error {
	if err != nil {
		return fmt.Errorf("%w on this system: %v", errors.ErrUnsupported, err)
	}
	return nil
}
