package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/bartender/bartender/monitor"
)

const controlRetryInterval = 2 * time.Second

func runMonitor(in invocation) (err error) {
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	cfg, err := in.configFile.loadConfig()
	if err != nil {
		return err
	}
	m, err := monitor.Start(cfg.Config)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, m.Close()) }()

	serveErrors := make(chan error, 2)
	serve := func(l net.Listener, h http.Handler) {
		server := &http.Server{Handler: h, ReadTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute}
		serveErrors <- server.Serve(l)
	}
	pageURL, filter := "off", &hostFilter{next: m}
	if cfg.Listen != "off" {
		l, err := net.Listen("tcp", cfg.Listen)
		if err != nil {
			return err
		}
		defer l.Close()
		filter.loopback = l.Addr().(*net.TCPAddr).IP.IsLoopback()
		filter.setAllowedHosts(cfg)
		go serve(l, filter)
		pageURL = fmt.Sprintf("http://%s/", l.Addr())
	}
	// A full or read-only disk prevents the control socket, but must not prevent the alarm about it.
	var control net.Listener
	var controlRetry <-chan time.Time
	startControl := func() {
		l, err := listenControl(cfg.State)
		if err != nil {
			err = fmt.Errorf("cannot create the control socket, so commands such as status and ack do not work: %w", err)
			if controlRetry == nil {
				slog.Error(err.Error())
			}
			controlRetry = time.After(controlRetryInterval)
		} else {
			control = l
			go serve(control, newControlHandler(m))
		}
		m.SetFault(err)
	}
	startControl()
	defer func() {
		if control != nil {
			control.Close()
			os.Remove(controlDirectory(cfg.State))
		}
	}()
	if len(cfg.Notify) == 0 {
		slog.Warn("there are no destinations, so incidents only go to this log and the page")
	}
	slog.Info("watching", "checks", len(cfg.Checks), "destinations", len(cfg.Notify), "page", pageURL)

	for {
		select {
		case err := <-serveErrors:
			return err
		case <-controlRetry:
			startControl()
		case sig := <-signals:
			if sig != syscall.SIGHUP {
				signal.Reset(os.Interrupt, syscall.SIGTERM) // A second signal terminates the process, even if Close blocks on disk I/O.
				slog.Info("stopping", "signal", sig)
				return nil
			}
			if err := reloadConfig(in.configFile, m, filter, cfg.Listen); err != nil {
				m.RefuseReload(err)
				slog.Error("not reloaded; keeping the previous configuration", "error", err)
			}
		}
	}
}

func reloadConfig(file configSource, m *monitor.Monitor, filter *hostFilter, listen string) error {
	cfg, err := file.loadConfig()
	if err != nil {
		return err
	}
	if cfg.Listen != listen {
		return fmt.Errorf("listen: changing it from %q to %q requires a restart", listen, cfg.Listen)
	}
	if err := m.Reload(context.Background(), cfg.Config); err != nil {
		return err
	}
	filter.setAllowedHosts(cfg)
	slog.Info("reloaded", "checks", len(cfg.Checks), "destinations", len(cfg.Notify))
	return nil
}
