package history

import (
	"bytes"
	"iter"
	"slices"

	bolt "go.etcd.io/bbolt"
)

// View is a read-only snapshot of a Store. The byte slices that it returns are valid until Read returns.
type View struct{ tx *bolt.Tx }

// Read returns the result of query on a view of s. The view of a nil Store is empty.
func Read[T any](s *Store, query func(View) (T, error)) (T, error) {
	if s == nil {
		return query(View{})
	}
	var result, zero T
	err := s.runVerified(func() error {
		return s.db.View(func(tx *bolt.Tx) (err error) {
			result, err = query(View{tx})
			return err
		})
	})
	if err != nil {
		return zero, err // query may still be running.
	}
	return result, nil
}

// iterateBucket yields a bucket's keys and values.
func iterateBucket(tx *bolt.Tx, bucket []byte) iter.Seq2[[]byte, []byte] {
	return func(yield func(key, value []byte) bool) {
		if tx == nil {
			return
		}
		cursor := tx.Bucket(bucket).Cursor()
		key, value := cursor.First()
		for key != nil && yield(key, value) {
			key, value = cursor.Next()
		}
	}
}

func (v View) get(bucket, key []byte) []byte {
	if v.tx == nil {
		return nil
	}
	return v.tx.Bucket(bucket).Get(key)
}

func appendSpans(spans []Span, list []byte) []Span {
	for ; len(list) >= spanSize; list = list[spanSize:] {
		spans = append(spans, decodeSpan(list))
	}
	return spans
}

// Contains reports whether i has been written.
func (v View) Contains(i Incident) bool { return v.get(incidentsBucket, i.key()) != nil }

// AppendDowntime appends the downtime of a check's past incidents to spans.
func (v View) AppendDowntime(spans []Span, check string) []Span {
	return appendSpans(spans, v.get(downtimeBucket, []byte(check)))
}

// ConfiguredSpans returns the intervals in which check was configured, oldest first.
func (v View) ConfiguredSpans(check string) []Span {
	return appendSpans(nil, v.get(configuredBucket, []byte(check)))
}

// CheckNames returns the names of the checks in the latest configuration.
func (v View) CheckNames() (names []string) {
	for name, spans := range iterateBucket(v.tx, configuredBucket) {
		if decodeSpan(spans[len(spans)-spanSize:]).To == OpenEnded {
			names = append(names, string(name))
		}
	}
	return names
}

// CoverageSpans returns the intervals in which the monitor ran, oldest first.
func (v View) CoverageSpans() (spans []Span) {
	for _, span := range iterateBucket(v.tx, coverageBucket) {
		spans = appendSpans(spans, span)
	}
	return spans
}

// HasMoreIncidentsThan reports whether more than count incidents are stored.
func (v View) HasMoreIncidentsThan(count int) bool {
	for _, list := range iterateBucket(v.tx, indexBucket) {
		if count -= len(list) / entrySize; count < 0 {
			return true
		}
	}
	return false
}

// A Selector reports whether to include the incidents of a check. If recordFilter
// is not nil, only those whose record passes it are included.
type Selector func(check string) (include bool, recordFilter func(record []byte) bool)

// FindIncidents counts the incidents that overlap period and that selectCheck
// includes. It returns the records of the limit latest to begin.
func (v View) FindIncidents(selectCheck Selector, period Span, limit int) (records [][]byte, total int) {
	var keys [][]byte
	var minBegan int64 // An incident that began before this cannot be among the limit latest.
	truncateKeys := func() {
		slices.SortFunc(keys, func(a, b []byte) int { return bytes.Compare(b, a) })
		if len(keys) > limit {
			minBegan = decodeTime(keys[limit])
			keys = keys[:limit]
		}
	}
	for name, list := range iterateBucket(v.tx, indexBucket) {
		include, recordFilter := selectCheck(string(name))
		if !include {
			continue
		}
		for offset := len(list) - entrySize; offset >= 0; offset -= entrySize {
			began, ended := decodeTime(list[offset:]), decodeTime(list[offset+keySize:])
			if began > period.To || ended < period.From || recordFilter != nil && !recordFilter(v.get(incidentsBucket, list[offset:offset+keySize])) {
				continue
			}
			total++
			if began >= minBegan {
				keys = append(keys, list[offset:offset+keySize])
			}
		}
		if len(keys)/4 > limit {
			truncateKeys()
		}
	}
	truncateKeys()
	for _, key := range keys {
		records = append(records, v.get(incidentsBucket, key))
	}
	return records, total
}
