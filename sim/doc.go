// Package sim tests a whole service, with its network and its failures, from one seed.
//
// A [World] has hosts. Each runs a function as bartender.Run does, on a Context whose
// sockets and clock are simulated, so the code under test is the production code:
//
//	sim.Explore(t, 100, func(t *testing.T, w *sim.World) {
//		db := w.Host("db", serve)          // calls fibernet.Listen(c, "tcp", ":7000")
//		client := w.Host("client", client) // calls fibernet.Dial(c, "tcp", "db:7000")
//		w.Sleep(time.Second)
//		w.Partition(client, db)
//		w.Sleep(time.Minute)
//		w.Heal(client, db)
//		if err := client.Wait(); err != nil {
//			t.Error(err)
//		}
//	})
//
// The seed decides what is nondeterministic in a real run: latency, segment boundaries, the
// order of readiness events, when tasks start and finish, forced yields, and the choices of
// Select. The same seed gives the same run. A fiber that blocks its loop fails the test.
//
// A World is a [testing/synctest] bubble, so time.Now, timers and context deadlines use the
// simulated clock, which does not advance while any goroutine is running. A World runs only
// while the test is blocked, and one loop or task at a time. The test and its hosts can
// therefore share variables without a lock. As in any bubble, the test must not call T.Run or
// T.Parallel. It must also call World.Sleep(0) instead of synctest.Wait.
//
// Package fiberfs uses each host's simulated [Disk]. Package os, package net, child processes,
// and the order of goroutines that the test starts with a go statement are not simulated.
package sim
