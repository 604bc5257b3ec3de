package coro

import (
	"math/rand/v2"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func newSet() (*Set, *Coroutine) {
	s, main := new(Set), new(Coroutine)
	s.Init(main, func() *Coroutine { return main })
	return s, main
}

func TestEachSwitchRunsTheCoroutineThatItNamesAndAnEndRunsTheMainOne(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		s, main := newSet()
		live := []*Coroutine{main}
		expected := main
		switchRandomly := func(from *Coroutine) {
			expected = live[random.IntN(len(live))]
			from.Switch(expected)
			assert.Same(t, from, expected, "seed %d", seed)
		}
		for range 8 {
			co := new(Coroutine)
			live = append(live, co)
			s.Start(co, func() {
				for random.IntN(10) > 0 || live[len(live)-1] != co {
					switchRandomly(co)
				}
				live = live[:len(live)-1]
				expected = main
			})
		}
		for len(live) > 1 {
			switchRandomly(main)
		}
		assert.Zero(t, s.started)
	}
}

func TestGoexitEndsOnlyItsCoroutine(t *testing.T) {
	s, main := newSet()
	var other, exiting Coroutine
	survived := false
	s.Start(&other, func() {
		other.Switch(&exiting)
		survived = true
	})
	s.Start(&exiting, runtime.Goexit)
	main.Switch(&other)
	require.False(t, survived)
	main.Switch(&other)
	assert.True(t, survived)
	assert.Zero(t, s.started)
}

//go:noinline
func switchFromNamedFrame(co, to *Coroutine) { co.Switch(to) }

func TestCallersDoesNotLetTheCoroutineRun(t *testing.T) {
	s, main := newSet()
	var co Coroutine
	ended := false
	s.Start(&co, func() {
		switchFromNamedFrame(&co, nil)
		ended = true
	})
	main.Switch(&co)
	frame, _ := runtime.CallersFrames(s.Callers(&co)).Next()
	assert.Contains(t, frame.Function, "switchFromNamedFrame")
	assert.False(t, ended)
	main.Switch(&co)
	assert.True(t, ended)
}
