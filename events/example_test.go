package events_test

import (
	"fmt"
	"log"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/events"
)

func Example() {
	c, err := bartender.New()
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()

	printEvent := func(e events.Event) error {
		fmt.Println(e.Type, e.Data)
		return nil
	}
	q := events.New(c)
	q.Bind("poll", events.Timer, printEvent)
	q.Bind("crash", events.Exception, printEvent)
	q.Bind("query", events.Realtime, printEvent)

	q.Emit("poll", "disk")
	q.Emit("poll", "memory")
	q.Emit("crash", "worker 3")
	q.Emit("query", "status")
	if err := c.Run(); err != nil {
		log.Fatal(err)
	}
	// Output:
	// query status
	// crash worker 3
	// poll disk
	// poll memory
}
