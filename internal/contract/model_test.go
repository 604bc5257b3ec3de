package contract

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	modelSeed     = flag.Uint64("model.seed", 1, "the seed of the first random program")
	modelRunCount = flag.Uint64("model.runs", 100, "how many random programs to run")
)

// Each seed generates a random program whose invariants are checked as it runs. Its
// historyHash must be equal on every backend.
func TestRandomProgramsSatisfyInvariants(t *testing.T) {
	hashBySeed := map[uint64]uint64{}
	looptest.ForEachBackend(t, func(t *testing.T, backend bartender.Option) {
		for seed := *modelSeed; seed < *modelSeed+*modelRunCount; seed++ {
			historyHash := runModel(t, seed, backend)
			if previousHash, ok := hashBySeed[seed]; ok {
				require.Equal(t, previousHash, historyHash, "seed %d: history hash differs between backends", seed)
			}
			hashBySeed[seed] = historyHash
		}
	})
}

// A model is one random program and its expected state.
type model struct {
	t              *testing.T
	c              *Context
	rng            *rand.Rand
	remainingSteps int    // shared by all fibers
	historyHash    uint64 // a hash of each step's kind, error and time
	closing        bool

	chans          []*bartender.Chan[int]
	lastItem       int
	itemBalance    map[int]int // by item: successful sends minus receives
	semaphore      *bartender.Semaphore
	permitCount    int
	fibers         []modelFiber
	liveFiberCount int
	parks          []*modelPark
	alarms         []*modelAlarm
	lastFiredAlarm *modelAlarm
}

type modelFiber struct {
	*bartender.Fiber
	scope *modelScope
	ended *bool
}

type modelPark struct {
	bartender.Waker
	wakeCount int
}

type modelAlarm struct {
	bartender.Alarm
	sequence int
	deadline time.Time
	pending  bool
}

// A modelScope is the expected cancellation state of one scope.
type modelScope struct {
	parent   *modelScope // nil for a fiber from Go
	deadline time.Time
	canceled bool
	shielded bool
}

// isCanceledAt reports whether s was cancelled, or has a deadline no later than at.
func (m *model) isCanceledAt(s *modelScope, at time.Time) bool {
	if s == nil {
		return m.closing
	}
	return s.canceled || !s.deadline.IsZero() && !s.deadline.After(at) || !s.shielded && m.isCanceledAt(s.parent, at)
}

func runModel(t *testing.T, seed uint64, backend bartender.Option) (historyHash uint64) {
	defer func() {
		if v := recover(); v != nil || t.Failed() {
			t.Fatalf("repeat with -model.seed=%d -model.runs=1 (panic: %v)", seed, v)
		}
	}()
	c := looptest.New(t, backend, withVirtualTime)
	m := &model{t: t, c: c, rng: rand.New(rand.NewPCG(seed, 0)), remainingSteps: 400, itemBalance: map[int]int{}}
	m.semaphore = bartender.NewSemaphore(c, 2)
	for range 3 {
		m.chans = append(m.chans, bartender.NewChan[int](c, m.rng.IntN(3)))
	}
	for range 12 {
		m.spawnFiber()
	}
	if err := c.Run(); m.liveFiberCount > 0 {
		require.ErrorIs(t, err, bartender.ErrDeadlock)
	} else {
		require.NoError(t, err)
	}
	for _, a := range m.alarms {
		require.False(t, a.pending, "an alarm never fired")
	}
	m.closing = true
	require.NoError(t, c.Close())
	require.Zero(t, m.liveFiberCount, "live fiber count after Close")
	for _, ch := range m.chans {
		for v, ok, _ := ch.TryRecv(); ok; v, ok, _ = ch.TryRecv() {
			m.itemBalance[v]--
		}
	}
	for item, n := range m.itemBalance {
		require.Zero(t, n, "item %d was lost (+) or duplicated (-)", item)
	}
	return m.historyHash
}

func pickRandom[T any](m *model, candidates []T) T { return candidates[m.rng.IntN(len(candidates))] }

// pickDuration returns 0 to 3 ms, so that equal deadlines are common.
func (m *model) pickDuration() time.Duration { return time.Duration(m.rng.IntN(4)) * time.Millisecond }

func (m *model) spawnFiber() {
	s, ended := &modelScope{}, false
	m.liveFiberCount++
	f := m.c.GoPriority(bartender.Priority(m.rng.IntN(3)-1), func() {
		for range 4 {
			_ = m.runSteps(s)
		}
		m.liveFiberCount--
		ended = true
	})
	m.fibers = append(m.fibers, modelFiber{f, s, &ended})
}

// runSteps runs up to three random steps in s, and returns the error of the last one.
func (m *model) runSteps(s *modelScope) (err error) {
	for n := 1 + m.rng.IntN(3); n > 0 && m.remainingSteps > 0; n-- {
		m.remainingSteps--
		kind := m.rng.IntN(20)
		err = m.runStep(s, kind)
		for _, b := range fmt.Append(nil, kind, err, m.c.Now().UnixNano()) {
			m.historyHash = m.historyHash*1099511628211 ^ uint64(b)
		}
	}
	return err
}

func (m *model) runStep(s *modelScope, kind int) error {
	switch kind {
	case 0:
		m.spawnFiber()
	case 1:
		f := pickRandom(m, m.fibers)
		f.scope.canceled = true
		f.Cancel()
	case 2:
		if m.rng.IntN(20) == 0 {
			pickRandom(m, m.chans).Close()
		}
	case 3:
		m.setAlarm(s)
	case 4:
		if len(m.parks) > 0 {
			if p := pickRandom(m, m.parks[max(len(m.parks)-3, 0):]); p.Wake() {
				p.wakeCount++
			}
		}
	case 5, 6, 7:
		return m.checkTimeout(s)
	case 8:
		return m.c.Shield(func() error { return m.checkTimeout(&modelScope{parent: s, shielded: true}) })
	case 9:
		return m.checkGroup(s)
	default:
		return m.checkWait(s, []func() error{
			m.checkSleep, m.checkSleep, m.sendItem, m.sendItem, m.receiveItem, m.receiveItem, m.checkSelect, m.checkPark, m.checkFiberWait, m.checkSemaphore,
		}[kind-10])
	}
	return nil
}

// checkWait checks that wait returns ErrCanceled if and only if s is cancelled. If a
// deadline equals the current time, both results are accepted.
func (m *model) checkWait(s *modelScope, wait func() error) error {
	alreadyCanceled := m.isCanceledAt(s, m.c.Now().Add(-1))
	startTime := m.c.Now()
	err := wait()
	now := m.c.Now()
	if errors.Is(err, bartender.ErrCanceled) {
		require.True(m.t, m.isCanceledAt(s, now), "a wait returned ErrCanceled in a scope that is not cancelled")
		require.True(m.t, !alreadyCanceled || now.Equal(startTime), "a cancelled wait did not fail immediately")
		return err
	}
	require.False(m.t, alreadyCanceled, "a cancelled wait returned %v", err)
	return nil
}

func (m *model) checkSleep() error {
	d, startTime := m.pickDuration(), m.c.Now()
	err := m.c.Sleep(d)
	elapsed := m.c.Now().Sub(startTime)
	require.True(m.t, elapsed == d || err != nil && elapsed < d, "Sleep(%v) returned %v after %v", d, err, elapsed)
	return err
}

func (m *model) sendItem() error {
	m.lastItem++
	item := m.lastItem
	err := pickRandom(m, m.chans).Send(item)
	if err == nil {
		m.itemBalance[item]++
	}
	return err
}

func (m *model) receiveItem() error {
	item, err := pickRandom(m, m.chans).Recv()
	if err == nil {
		m.itemBalance[item]--
	}
	return err
}

func (m *model) checkSelect() error {
	items, cases := make([]int, 3), make([]bartender.Case, 3)
	balanceDeltas := make([]int, 3)
	for i := range cases {
		if balanceDeltas[i] = pickRandom(m, []int{1, -1}); balanceDeltas[i] > 0 {
			m.lastItem++
			items[i] = m.lastItem
			cases[i] = pickRandom(m, m.chans).SendCase(&items[i])
		} else {
			cases[i] = pickRandom(m, m.chans).RecvCase(&items[i])
		}
	}
	i, err := m.c.Select(cases...)
	require.Equal(m.t, err == bartender.ErrCanceled, i < 0)
	if err == nil {
		m.itemBalance[items[i]] += balanceDeltas[i]
	}
	return err
}

func (m *model) checkPark() error {
	p := &modelPark{Waker: m.c.Waker()}
	m.parks = append(m.parks, p)
	err := m.c.Park()
	require.True(m.t, err == nil && p.wakeCount == 1 || err != nil && p.wakeCount == 0, "Park returned %v with wakeCount=%d", err, p.wakeCount)
	require.False(m.t, p.Wake(), "Wake returned true after Park had returned")
	return err
}

func (m *model) checkFiberWait() error {
	f := pickRandom(m, m.fibers)
	err := f.Wait()
	if errors.Is(err, bartender.ErrDeadlock) { // f is the calling fiber
		return m.checkSleep()
	}
	require.True(m.t, err != nil || *f.ended, "Wait returned nil before the fiber ended")
	return err
}

func (m *model) checkSemaphore() error {
	return m.semaphore.Do(func() error {
		m.permitCount++
		defer func() { m.permitCount-- }()
		require.LessOrEqual(m.t, m.permitCount, 2)
		return m.checkSleep()
	})
}

func (m *model) checkTimeout(outer *modelScope) error {
	d := m.pickDuration()
	s := &modelScope{parent: outer, deadline: m.c.Now().Add(d), canceled: d == 0}
	err := m.c.Timeout(d, func() error { return m.runSteps(s) })
	if err == bartender.ErrTimeout {
		require.False(m.t, m.c.Now().Before(s.deadline), "Timeout returned ErrTimeout before its deadline")
		return nil
	}
	require.True(m.t, err == nil || m.isCanceledAt(outer, m.c.Now()), "Timeout returned the ErrCanceled of its own scope")
	return err
}

func (m *model) checkGroup(outer *modelScope) error {
	s, activeCount, failureCount := &modelScope{parent: outer}, 0, 0
	member := func() error {
		err := m.runSteps(s)
		if activeCount--; m.rng.IntN(5) == 0 {
			s.canceled, err = true, errInjected
			failureCount++
		}
		return err
	}
	err := m.c.Group(func(g *Group) error {
		g.SetLimit(m.rng.IntN(3))
		for range m.rng.IntN(4) {
			activeCount++
			g.Go(member)
		}
		activeCount++
		return member()
	})
	require.Zero(m.t, activeCount, "active member count after Group returned")
	require.Equal(m.t, failureCount > 0, errors.Is(err, errInjected))
	if failureCount > 0 {
		return nil
	}
	require.True(m.t, err == nil || m.isCanceledAt(outer, m.c.Now()), "Group returned the ErrCanceled of its own scope")
	return err
}

// setAlarm sets an alarm whose callback runs a random step that cannot wait, and may
// delete a random alarm.
func (m *model) setAlarm(s *modelScope) {
	if m.closing {
		return
	}
	a := &modelAlarm{sequence: len(m.alarms), deadline: m.c.Now().Add(m.pickDuration()), pending: true}
	a.Alarm = m.c.Alarm(a.deadline, func() {
		assert.True(m.t, a.pending, "an alarm fired twice, or after it was deleted")
		assert.Equal(m.t, a.deadline, m.c.Now())
		if last := m.lastFiredAlarm; last != nil && last.deadline.Equal(a.deadline) {
			assert.Less(m.t, last.sequence, a.sequence)
		}
		a.pending, m.lastFiredAlarm = false, a
		_ = m.runStep(s, m.rng.IntN(5))
	})
	m.alarms = append(m.alarms, a)
	deletionCandidate := pickRandom(m, m.alarms)
	if m.rng.IntN(2) == 0 {
		require.Equal(m.t, deletionCandidate.pending, m.c.DeleteAlarm(deletionCandidate.Alarm))
		deletionCandidate.pending = false
	}
}
