// Package monitorpage tests the monitor's pages in Chromium, which it finds on
// PATH. Without it the tests are skipped, unless CI is set.
package monitorpage
