package timefmt

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestParseDurationAcceptsSpacesAndLongUnits(t *testing.T) {
	for text, expected := range map[string]time.Duration{
		"0": 0, "30 s": 30 * time.Second, "1 min": time.Minute, "1w2d": 9 * Day, "1d12h": 36 * time.Hour, " 2 Hours ": 2 * time.Hour, "5\u00a0m": 5 * time.Minute,
	} {
		actual, err := ParseDuration(text)
		assert.NoError(t, err, text)
		assert.Equal(t, expected, actual, text)
	}
	for _, text := range []string{"", "30", "1h30", "1M", "1 month", "1,5h", "s", "99999999w"} {
		_, err := ParseDuration(text)
		assert.Error(t, err, text)
	}
}

func TestParsePastTimeAcceptsEachFormat(t *testing.T) {
	now := time.Date(2027, 3, 2, 9, 0, 0, 0, time.FixedZone("", 3600))
	for text, expected := range map[string]string{
		"12h": "2027-03-01 21:00:00", "22:00": "2027-03-01 22:00:00", "8:30": "08:30:00", "2027-02-01": "2027-02-01 00:00:00", "2027-03-02T01:00:00Z": "02:00:00",
	} {
		actual, err := ParsePastTime(text, now)
		assert.NoError(t, err)
		assert.Equal(t, expected, FormatTime(actual, now))
	}
	assert.Equal(t, "2d23h", FormatAge(3*Day-time.Second))
}
