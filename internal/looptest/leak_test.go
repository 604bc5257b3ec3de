package looptest

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestLeakCheckDetectsGoroutineAndDescriptor(t *testing.T) {
	CheckLeaks(t)
	before := listResources()
	file, err := os.Open(os.DevNull)
	require.NoError(t, err)
	defer file.Close()
	assert.Len(t, findNewResources(before), 1)

	done := make(chan struct{})
	defer close(done)
	go func() { <-done }()
	assert.Len(t, findNewResources(before), 2)
}
