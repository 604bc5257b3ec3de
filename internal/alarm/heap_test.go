package alarm

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestAlarmOrderIsPreservedAcrossRingAndHeap(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		var h Heap
		var model []entry // in insertion order
		var now time.Duration
		for range 3000 {
			switch op := random.IntN(100); {
			case op < 55:
				delay := time.Duration(100) // a constant delay is stored in the ring
				if random.Uint64N(20) < seed {
					delay = []time.Duration{0, 99, 101, time.Hour, time.Duration(random.IntN(200))}[random.IntN(5)]
				}
				model = append(model, entry{now + delay, h.Add(now+delay, 0, func() {})})
			case op < 95 && len(model) > 0:
				i := []int{0, len(model) - 1, random.IntN(len(model)), len(model) / 2}[random.IntN(4)]
				require.True(t, h.Delete(model[i].ID), "seed %d", seed)
				model = slices.Delete(model, i, i+1)
			default:
				now += time.Duration(random.IntN(10))
				expected := slices.DeleteFunc(slices.Clone(model), func(e entry) bool { return e.when > now })
				slices.SortStableFunc(expected, func(a, b entry) int { return cmp.Compare(a.when, b.when) })
				var actual []entry
				h.CollectDue(now, 4096)
				for h.HasDue() {
					e := h.due.Pop()
					if h.isActive(e.ID) {
						actual = append(actual, e)
						h.freeSlot(e.ID)
					}
				}
				require.True(t, slices.Equal(expected, actual), "seed %d", seed)
				model = slices.DeleteFunc(model, func(e entry) bool { return e.when <= now })
			}
		}
		require.Equal(t, len(model), h.activeCount, "seed %d", seed)
	}
}

func TestDeletedEntriesDoNotAccumulateInRing(t *testing.T) {
	var h Heap
	h.Add(0, 0, func() {})
	last := h.Add(1, 0, func() {})
	for when := range time.Duration(10_000) {
		next := h.Add(2+when, 0, func() {})
		h.Delete(last) // in the middle of the ring
		last = next
	}
	require.Less(t, h.pending.len(), 100)
}

func TestTrimPreservesActiveAlarmsAndKeepsStaleIDsInvalid(t *testing.T) {
	var h Heap
	var ids []ID
	for when := range time.Duration(50_000) {
		ids = append(ids, h.Add(when, 0, func() {}))
	}
	retained := ids[100]
	for _, a := range ids {
		if a != retained {
			h.Delete(a)
		}
	}
	h.trimCapacity()
	require.False(t, h.IsSparse())
	require.Len(t, h.slots, 101)
	addedAfterTrim := h.Add(0, 0, func() {})
	require.False(t, h.Delete(ids[0]) || h.Delete(ids[len(ids)-1]))
	h.CollectDue(time.Hour, 4096)
	require.Equal(t, 2, h.due.Len())
	require.Equal(t, []ID{addedAfterTrim, retained}, []ID{h.due.Pop().ID, h.due.Pop().ID})
}
