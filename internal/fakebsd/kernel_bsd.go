//go:build !linux

package fakebsd

import "github.com/bartender/bartender/internal/config"

// Option does nothing on macOS and the BSDs, which need no emulation.
func Option(*config.Config) {}
