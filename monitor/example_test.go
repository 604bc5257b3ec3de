package monitor_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/bartender/bartender/monitor"
)

func Example() {
	printNotice := func(_ context.Context, n monitor.Notice) error {
		fmt.Println(n.Title(), "-", n.Cause)
		return nil
	}
	m, err := monitor.Start(monitor.Config{
		Instance: "web1",
		Checks:   []monitor.Check{{Name: "payments", Probe: monitor.Exceptions{}}},
		Notify:   []monitor.Destination{{Action: monitor.ActionFunc(printNotice)}},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer m.Close()

	m.Report("payments", errors.New("the gateway refused our key"))
	// Output: CRITICAL: payments on web1 - the gateway refused our key
}

func ExampleFunc() {
	backlog := monitor.Func(func(context.Context) error {
		return monitor.Warn(errors.New("1200 jobs are waiting"))
	})
	status, err := monitor.Once(context.Background(), monitor.Config{Checks: []monitor.Check{{Name: "backlog", Probe: backlog}}})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(status.Summary(), "-", status.Checks[0].Cause)
	// Output: 1 warning - 1200 jobs are waiting
}
