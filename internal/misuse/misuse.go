// Package misuse logs mistakes that a caller is likely to overlook, because it discards the error.
package misuse

import (
	"errors"
	"runtime/debug"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/config"
)

// LogWrongLoop logs err, the result of method on a connection of c, if it is
// bartender.ErrWrongGoroutine. It logs once for each Context. Any goroutine.
func LogWrongLoop(c *bartender.Context, method string, err error) {
	if !errors.Is(err, bartender.ErrWrongGoroutine) {
		return
	}
	isFirst := false
	config.WrongLoopOnce(c).Do(func() { isFirst = true })
	if isFirst { // outside Do, because a log handler may call method
		c.Logger().Error(method+" was called from the wrong loop and sent nothing: use a Hub or Context.Post; later calls are not logged",
			"error", err, "stack", string(debug.Stack()))
	}
}
