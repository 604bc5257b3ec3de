package maintenance

import (
	"testing"
	"time"
	_ "time/tzdata"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestWindowsFollowTheCalendar(t *testing.T) {
	weekend := Spec{From: "23:00", For: 3 * time.Hour, Days: []string{"Sat"}, Zone: "Europe/Berlin"}
	oneTime := Spec{From: "2027-03-01 02:30", For: time.Hour, Zone: "UTC"}
	for _, tc := range []struct {
		spec      Spec
		timestamp string
		expected  bool
	}{
		{weekend, "2027-01-02T21:59:59Z", false}, {weekend, "2027-01-02T22:00:00Z", true},
		{weekend, "2027-01-03T00:59:59Z", true}, {weekend, "2027-01-03T01:00:00Z", false},
		{weekend, "2027-01-03T22:30:00Z", false}, {weekend, "2027-07-03T21:00:00Z", true},
		{oneTime, "2027-03-01T03:00:00Z", true}, {oneTime, "2027-03-02T03:00:00Z", false},
	} {
		w, err := Parse(tc.spec)
		require.NoError(t, err)
		instant, err := time.Parse(time.RFC3339, tc.timestamp)
		require.NoError(t, err)
		assert.Equal(t, tc.expected, w.Contains(instant), tc.timestamp)
	}
}

func TestWindowsAcrossDSTTransitions(t *testing.T) {
	for _, tc := range []struct{ zone, day, from, start string }{
		{"Europe/Berlin", "Sun", "02:00", "2027-10-31T00:00:00Z"},    // ambiguous: the first occurrence
		{"America/New_York", "Sun", "01:30", "2027-11-07T05:30:00Z"}, // ambiguous: the first occurrence
		{"Europe/Berlin", "Sun", "02:30", "2027-03-28T01:00:00Z"},    // skipped
		{"America/New_York", "Sun", "02:00", "2027-03-14T07:00:00Z"}, // skipped
		{"America/Santiago", "Sun", "00:00", "2024-09-08T04:00:00Z"}, // a midnight that is skipped
		{"Europe/Berlin", "", "2027-10-31 02:30", "2027-10-31T00:30:00Z"},
		{"America/New_York", "", "2027-03-14 02:30", "2027-03-14T07:00:00Z"},
	} {
		spec := Spec{From: tc.from, For: 20 * time.Minute, Zone: tc.zone}
		if tc.day != "" {
			spec.Days = []string{tc.day}
		}
		w, err := Parse(spec)
		require.NoError(t, err)
		start, err := time.Parse(time.RFC3339, tc.start)
		require.NoError(t, err)
		for offset := -26 * time.Hour; offset < 26*time.Hour; offset += 10 * time.Minute {
			assert.Equal(t, offset >= 0 && offset < spec.For, w.Contains(start.Add(offset)), "%v %v", tc, offset)
		}
	}
}
