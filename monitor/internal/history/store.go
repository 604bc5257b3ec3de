// Package history stores closed incidents, downtime, and the intervals in which the
// monitor ran, in a bbolt file, and computes uptime from them. Incident records are opaque to it.
//
// Times are Unix seconds in four big-endian bytes. Format 1 has these buckets:
//
//	meta        "version"     -> the format, in decimal
//	incidents   began, hash   -> the record; hash is the first 8 bytes of its ID's SHA-256
//	index       check's name  -> began, hash and end of each of its incidents
//	down        check's name  -> from, to and seconds down of each interval of downtime
//	configured  check's name  -> from, to and zero for each interval in the configuration
//	watched     from          -> from, to and zero for an interval in which the monitor ran
//
// Each check's lists are packed into one value, so that a query over all
// checks reads 28 bytes per incident and not the records.
package history

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
)

const (
	formatVersion = 1

	keySize   = 12
	entrySize = keySize + 4
	spanSize  = 12

	// OpenEnded is the To of a Span that has not ended.
	OpenEnded = math.MaxUint32
)

var (
	metaBucket       = []byte("meta")
	incidentsBucket  = []byte("incidents")
	indexBucket      = []byte("index")
	downtimeBucket   = []byte("down")
	configuredBucket = []byte("configured")
	coverageBucket   = []byte("watched")

	allBuckets = [][]byte{metaBucket, incidentsBucket, indexBucket, downtimeBucket, configuredBucket, coverageBucket}
	versionKey = []byte("version")
)

// Span is a time interval, in Unix seconds.
type Span struct {
	From int64 `json:"from"`
	To   int64 `json:"to"`
	Down int64 `json:"down,omitempty"` // how many of its seconds were downtime
}

// Incident is a closed incident. Record is its encoded form, which is stored as it is.
type Incident struct {
	Check, ID    string
	Began, Ended int64
	Down         []Span
	Record       []byte
}

func (i Incident) key() []byte {
	hash := sha256.Sum256([]byte(i.ID))
	return append(appendTime(nil, i.Began), hash[:keySize-4]...)
}

func appendTime(b []byte, t int64) []byte {
	return binary.BigEndian.AppendUint32(b, uint32(min(max(t, 0), OpenEnded)))
}

func decodeTime(b []byte) int64 { return int64(binary.BigEndian.Uint32(b)) }

func appendSpan(b []byte, s Span) []byte {
	return appendTime(appendTime(appendTime(b, s.From), s.To), s.Down)
}

func decodeSpan(b []byte) Span { return Span{decodeTime(b), decodeTime(b[4:]), decodeTime(b[8:])} }

// Update is a set of changes to a Store. Writing it is idempotent.
type Update struct {
	Now        int64
	Incidents  []Incident       // closed incidents
	Coverage   []Span           // new or extended intervals in which the monitor ran
	Configured map[string]int64 // the time at which each configured check was added; nil if unchanged
	Retention  int64            // if not zero, an entry is deleted once the monitor has run for this many seconds since its end
}

// Write applies u in one transaction, and syncs it.
func (s *Store) Write(u Update) error {
	return s.runVerified(func() error {
		return s.db.Update(func(tx *bolt.Tx) error {
			w := &txWriter{tx: tx}
			w.addIncidents(u.Incidents)
			for _, span := range u.Coverage {
				w.put(coverageBucket, appendTime(nil, span.From), appendSpan(nil, span))
			}
			if u.Configured != nil {
				w.updateConfigured(u.Configured, u.Now)
			}
			if u.Retention != 0 {
				// Counting back from u.Now would delete everything while the clock is wrongly ahead.
				w.deleteExpired(NewCoverage(View{tx}.CoverageSpans(), u.Now).findStartOfLast(u.Retention))
			}
			if errors.Is(w.err, bolterrors.ErrIncompatibleValue) { // A value has the flags of a bucket.
				return fmt.Errorf("%w: %w", ErrCorrupt, w.err)
			}
			return w.err
		})
	})
}

// txWriter wraps a write transaction. After the first error, which it stores in err, its writes do nothing.
type txWriter struct {
	tx  *bolt.Tx
	err error
}

// put stores a value, or removes the key if the value is empty.
func (w *txWriter) put(bucket, key, value []byte) {
	if w.err != nil {
		return
	}
	b := w.tx.Bucket(bucket)
	b.FillPercent = 0.9 // Keys are inserted in nearly ascending order, or overwritten.
	if len(value) == 0 {
		w.err = b.Delete(key)
	} else {
		w.err = b.Put(key, value)
	}
}

// putAll stores values in key order, which is the fastest for bbolt.
func (w *txWriter) putAll(bucket []byte, values map[string][]byte) {
	for _, key := range slices.Sorted(maps.Keys(values)) {
		w.put(bucket, []byte(key), values[key])
	}
}

func (w *txWriter) appendAll(bucket []byte, suffixes map[string][]byte) {
	for name := range suffixes {
		suffixes[name] = slices.Concat(w.tx.Bucket(bucket).Get([]byte(name)), suffixes[name])
	}
	w.putAll(bucket, suffixes)
}

func (w *txWriter) addIncidents(incidents []Incident) {
	records, index, down := map[string][]byte{}, map[string][]byte{}, map[string][]byte{}
	for _, i := range incidents {
		key := i.key()
		records[string(key)] = i.Record
		if w.tx.Bucket(incidentsBucket).Get(key) != nil {
			continue
		}
		index[i.Check] = appendTime(append(index[i.Check], key...), i.Ended)
		for _, span := range i.Down {
			down[i.Check] = appendSpan(down[i.Check], span)
		}
	}
	w.putAll(incidentsBucket, records)
	w.appendAll(indexBucket, index)
	w.appendAll(downtimeBucket, down)
}

// updateConfigured opens a span for each of checks that has no open one, and closes those of all other checks at now.
func (w *txWriter) updateConfigured(checks map[string]int64, now int64) {
	added, changed := maps.Clone(checks), map[string][]byte{}
	for name, spans := range iterateBucket(w.tx, configuredBucket) {
		last := len(spans) - spanSize
		span := decodeSpan(spans[last:])
		if span.To != OpenEnded {
			continue
		}
		if _, isConfigured := checks[string(name)]; !isConfigured {
			changed[string(name)] = appendSpan(bytes.Clone(spans[:last]), Span{From: span.From, To: now})
		}
		delete(added, string(name))
	}
	w.putAll(configuredBucket, changed)
	openedSpans := map[string][]byte{}
	for name, since := range added {
		openedSpans[name] = appendSpan(nil, Span{From: since, To: OpenEnded})
	}
	w.appendAll(configuredBucket, openedSpans)
}

func (w *txWriter) deleteExpired(before int64) {
	for _, entry := range w.deleteItems(indexBucket, entrySize, func(entry []byte) bool { return decodeTime(entry[keySize:]) < before }) {
		w.put(incidentsBucket, entry[:keySize], nil)
	}
	for _, bucket := range [][]byte{downtimeBucket, configuredBucket, coverageBucket} {
		w.deleteItems(bucket, spanSize, func(span []byte) bool { return decodeSpan(span).To < before })
	}
}

// deleteItems deletes the items for which isExpired is true from each list in bucket, and returns them. An item has itemSize bytes.
func (w *txWriter) deleteItems(bucket []byte, itemSize int, isExpired func([]byte) bool) (removed [][]byte) {
	changed := map[string][]byte{}
	for key, list := range iterateBucket(w.tx, bucket) {
		items := slices.Collect(slices.Chunk(list, itemSize))
		if !slices.ContainsFunc(items, isExpired) {
			continue
		}
		var retained []byte
		for _, item := range items {
			if isExpired(item) {
				removed = append(removed, bytes.Clone(item))
			} else {
				retained = append(retained, item...)
			}
		}
		changed[string(key)] = retained
	}
	w.putAll(bucket, changed)
	return removed
}
