package fiberfs_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberfs"
)

// Three fibers append a durable record each, with one write and one fsync.
func ExampleFile_Sync() {
	directory, err := os.MkdirTemp("", "example")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(directory)

	err = bartender.Run(context.Background(), func(c *bartender.Context) error {
		f, err := fiberfs.OpenFile(c, filepath.Join(directory, "log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
		if err != nil {
			return err
		}
		defer f.Close()
		err = c.Group(func(g *bartender.Group) error {
			for i := range 3 {
				g.Go(func() error {
					if err := f.Queue(fmt.Appendln(nil, "record", i)); err != nil {
						return err
					}
					return f.Sync()
				})
			}
			return nil
		})
		if err != nil {
			return err
		}
		content, err := fiberfs.ReadFile(c, f.Name())
		fmt.Printf("%s", content)
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
	// Output:
	// record 0
	// record 1
	// record 2
}
