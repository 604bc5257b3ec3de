package list

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestListMatchesSliceModel(t *testing.T) {
	var l List[int]
	var expected []int
	links, random := make([]Link[int], 6), rand.New(rand.NewPCG(1, 1))
	for range 1000 {
		i := random.IntN(len(links))
		if n := &links[i]; slices.Contains(expected, i) || random.IntN(4) == 0 {
			l.Remove(n)
			expected = slices.DeleteFunc(expected, func(v int) bool { return v == i })
		} else {
			n.Value = i
			l.Push(n)
			expected = append(expected, i)
		}
		require.True(t, slices.Equal(expected, slices.Collect(l.All)))
		require.Equal(t, len(expected) == 0, l.Front() == nil)
		if len(expected) > 0 {
			require.Equal(t, expected[len(expected)-1], l.Back().Value)
		}
	}
}

func TestAllAllowsRemovalOfCurrentElement(t *testing.T) {
	var l List[int]
	links := []Link[int]{{Value: 0}, {Value: 1}, {Value: 2}}
	for i := range links {
		l.Push(&links[i])
	}
	var visited []int
	for i := range l.All {
		l.Remove(&links[i])
		visited = append(visited, i)
	}
	assert.Equal(t, []int{0, 1, 2}, visited)
	assert.Nil(t, l.Front())
}

func TestRingPreservesOrderAcrossWrapAndGrowth(t *testing.T) {
	var r Ring[int]
	pushed, popped, random := 0, 0, rand.New(rand.NewPCG(1, 1))
	for range 1000 {
		if r.Len() == 0 || random.IntN(5) < 3 {
			r.Push(pushed)
			pushed++
		} else {
			require.Equal(t, popped, r.Pop())
			popped++
		}
		require.Equal(t, pushed-popped, r.Len())
	}
}

func TestRingPreservesOrderAcrossTrim(t *testing.T) {
	const maxLength = 1 << 15
	for _, headOffset := range []int{0, 2000} { // with a non-zero offset, the last values wrap around
		var r Ring[int]
		for i := range maxLength + headOffset {
			if r.Len() == maxLength {
				r.Pop()
			}
			r.Push(i)
		}
		for expected := headOffset; r.Len() > 0; expected++ {
			require.Equal(t, expected, r.Pop())
			r.Trim()
		}
		assert.Less(t, len(r.items), maxLength)
	}
}
