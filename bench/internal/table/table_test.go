package table

import (
	"errors"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

var cost = Column{Name: "ns", Better: Lower}

func TestMeasuredSidesInterleaveAndRatiosComeFromMedians(t *testing.T) {
	var order, out strings.Builder
	side := func(name string, role Role, values ...float64) Side {
		return Side{Name: name, Role: role, Measure: func(Trial) (Sample, error) {
			order.WriteString(name)
			if len(values) == 0 {
				return nil, errors.New("wrong bytes")
			}
			v := values[0]
			values = values[1:]
			return Sample{cost: v}, nil
		}}
	}
	r := Runner{Out: &out, Rounds: 3}
	err := r.Run([]Table{{Columns: []Column{cost}, Rows: []Row{{Name: "row", Sides: []Side{
		side("a", Ours, 10, 900, 9),
		side("b", Peer, 40, 40, 40),
		side("c", Peer, 1, 20, 21),
		side("d", Limit, 8, 8, 8),
		side("e", Peer, 1),
	}}}}})

	assert.EqualError(t, err, "row, e: wrong bytes")
	assert.Equal(t, "abcde"+"bcdea"+"cdab", order.String())
	assert.Contains(t, out.String(), "| row | a | 10.0 (2.00×, 80% of d) | ±98% |")
	assert.Contains(t, out.String(), "| row | e | failed |")
	assert.Contains(t, out.String(), "| row | a | c | ns | 2.00× |")
}

// A fakeInstance appends its name to events for each slice, and the name in upper case when it is stopped.
type fakeInstance struct {
	name     string
	events   *strings.Builder
	totals   Totals
	sliceErr error
}

func (f fakeInstance) RunSlice(d time.Duration) error {
	f.events.WriteString(f.name)
	time.Sleep(d)
	return f.sliceErr
}

func (f fakeInstance) Finish() (Totals, error) { return f.totals, nil }

func (f fakeInstance) Stop(err error) error {
	f.events.WriteString(strings.ToUpper(f.name))
	return err
}

func TestSlicesRotateAndAFailedSideIsStopped(t *testing.T) {
	var events, out strings.Builder
	newSide := func(name string, sliceErr error) Side {
		return Side{Name: name, Start: func(Trial) (Instance, error) {
			events.WriteString("+")
			return fakeInstance{name, &events, Totals{cost: {1, 1}}, sliceErr}, nil
		}}
	}
	r := Runner{Out: &out, Rounds: 1, Duration: 200 * time.Millisecond, Slice: time.Millisecond}
	err := r.Run([]Table{{Columns: []Column{cost}, Rows: []Row{{Name: "row", Sides: []Side{
		newSide("a", nil), newSide("b", nil), newSide("c", errors.New("wrong bytes")),
	}}}}})

	assert.EqualError(t, err, "row, c: wrong bytes")
	const cycles = "abc" + "ba" + "ab" + "ab" + "ba" // the deadline can end the round after any cycle
	sliceOrder := strings.TrimSuffix(strings.TrimPrefix(events.String(), "+++"), "ABC")
	assert.Regexp(t, `^\+\+\+abc(ab|ba)+ABC$`, events.String())
	assert.True(t, strings.HasPrefix(sliceOrder, cycles) || strings.HasPrefix(cycles, sliceOrder), sliceOrder)
	assert.Contains(t, out.String(), "| row | c | failed |")
}

func TestFiguresAreQuotientsOfTotalsAndEachSideHasItsOwnBaseline(t *testing.T) {
	var events, out strings.Builder
	newSide := func(name string, role Role, byCheckout map[string][]Quotient) Side {
		return Side{Name: name, Role: role, Start: func(trial Trial) (Instance, error) {
			rounds := byCheckout[trial.Baseline]
			byCheckout[trial.Baseline] = rounds[1:]
			return fakeInstance{events: &events, totals: Totals{cost: rounds[0]}}, nil
		}}
	}
	all := regexp.MustCompile("")
	r := Runner{Out: &out, Rows: all, Sides: all, Rounds: 2, Baseline: "old"}
	assert.NoError(t, r.Run(r.Choose([]Table{{Columns: []Column{cost}, Rows: []Row{{Name: "row", Sides: []Side{
		newSide("a", Ours, map[string][]Quotient{"": {{10, 1}, {90, 3}}, "old": {{20, 1}, {180, 3}}}),
		newSide("b", Ours, map[string][]Quotient{"": {{5, 1}, {5, 1}}, "old": {{4, 1}, {6, 1}}}),
		newSide("c", Peer, map[string][]Quotient{"": {{100, 1}, {100, 1}}}),
	}}}}})))

	assert.Contains(t, out.String(), "| row | a | 25.0 (4.00×, 2.00× baseline) | ±0% |")
	assert.Contains(t, out.String(), "| row | a@baseline | 50.0 | – |")
	assert.Contains(t, out.String(), "| row | b | 5.00 (20.00×, 1.00× baseline) | ±20% |")
}

func TestTheChartHasMeasuredHeadlinesAndKeepsLabelsAsText(t *testing.T) {
	side := func(name string, role Role, value float64) Side {
		return Side{Name: name, Role: role, Measure: func(Trial) (Sample, error) { return Sample{cost: value}, nil }}
	}
	var out strings.Builder
	r := Runner{Out: &out, Rounds: 1}
	assert.NoError(t, r.Run([]Table{{Columns: []Column{cost}, Rows: []Row{
		{Name: "row", Sides: []Side{side("a", Ours, 10), side("b", Peer, 40), side("c", Peer, 5)}},
	}}}))
	svg := r.Chart([]Headline{{"x < y", "row", "a", "b"}, {"best", "row", "a", ""}, {"skipped", "other", "a", ""}})

	assert.Contains(t, out.String(), "| x < y | row | ns | 10.0 | b 40.0 | 4.00× |")
	assert.Contains(t, svg, "x &lt; y")
	assert.Contains(t, svg, "0.50× c")
	assert.NotContains(t, svg, "skipped")
}
