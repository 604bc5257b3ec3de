package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"syscall"

	"github.com/bartender/bartender/monitor"
)

// The commands in this file do not need a running barwatch.

func validateFile(in invocation) error {
	if in.configFile.displayPath == "" {
		return fmt.Errorf("there is no %s here and no -config", defaultConfigFiles[0])
	}
	cfg, err := in.configFile.loadConfig()
	if err == nil {
		fmt.Printf("%s is valid: %s, %s\n", in.configFile.displayPath, formatCount(len(cfg.Checks), "check"), formatCount(len(cfg.Notify), "destination"))
	}
	return err
}

func newInterruptContext() (context.Context, context.CancelFunc) {
	return signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
}

func checkOnce(in invocation) error {
	cfg, err := in.configFile.loadConfig()
	if err != nil {
		return err
	}
	ctx, stop := newInterruptContext()
	defer stop()
	s, err := monitor.Once(ctx, cfg.Config)
	if len(s.Checks) > 0 { // Once returns results even if a probe has not returned.
		in.printStatus(s)
	}
	if ctx.Err() != nil {
		return errors.New("interrupted")
	}
	if err == nil && s.States[monitor.StateCritical]+s.States[monitor.StateWarning] > 0 {
		return errFailureReported
	}
	return err
}

func sendTestNotice(in invocation) error {
	cfg, err := in.configFile.loadConfig()
	if err != nil {
		return err
	}
	ctx, stop := newInterruptContext()
	defer stop()
	results, err := monitor.SendTest(ctx, cfg.Config, in.args...)
	for _, d := range results {
		fmt.Printf("%s: %s\n", d.Name, cmp.Or(d.Error, "sent"))
		if d.Error != "" {
			err = cmp.Or(err, errFailureReported)
		}
	}
	return err
}

func showVersion(invocation) error {
	info, ok := debug.ReadBuildInfo()
	if !ok {
		return errors.New("this binary contains no build information")
	}
	fmt.Printf("barwatch %s %s %s/%s\n", info.Main.Version, info.GoVersion, runtime.GOOS, runtime.GOARCH)
	return nil
}
