package scopectx

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

type key int

func TestCancelPropagatesErrorToDerivedContextsSynchronously(t *testing.T) {
	for _, err := range []error{context.Canceled, context.DeadlineExceeded} {
		c := New(nil, time.Time{})
		child, cancel := context.WithCancel(c)
		defer cancel()
		stop := context.AfterFunc(c, func() { t.Error("the AfterFunc callback ran after stop") })
		assert.True(t, stop())
		assert.NoError(t, c.Err())
		c.Cancel(err)
		c.Cancel(assert.AnError)
		<-c.Done()
		assert.Equal(t, err, child.Err())
		assert.Equal(t, err, context.Cause(c))
	}
}

func TestDeadlineExpiresThroughDoneAndErr(t *testing.T) {
	awaited := New(nil, time.Now().Add(time.Millisecond))
	<-awaited.Done()
	assert.Equal(t, context.DeadlineExceeded, awaited.Err())
	assert.Equal(t, context.DeadlineExceeded, New(nil, time.Now()).Err())
}

func TestValueLookupIsInnermostFirstAndIgnoresCancellation(t *testing.T) {
	outer, cancel := context.WithCancel(context.WithValue(context.WithValue(t.Context(), key(1), "outer"), key(2), "outer"))
	cancel()
	var empty *Values
	c := New(empty.With(outer).With(context.WithValue(t.Context(), key(2), "inner")), time.Time{})
	assert.Equal(t, "outer", c.Value(key(1)))
	assert.Equal(t, "inner", c.Value(key(2)))
	assert.NoError(t, context.Cause(c))
}

func TestValueLookupTerminatesWithDeepNesting(t *testing.T) {
	var values *Values
	for i := range 100 {
		values = values.With(context.WithValue(New(values, time.Time{}), key(i), i))
	}
	c := New(values, time.Time{})
	assert.Equal(t, 0, c.Value(key(0)))
	assert.Nil(t, c.Value(key(-1)))
}
