// Package epoll is an epoll instance that can be slept on, with a timeout finer
// than a millisecond, and woken. It is empty on systems other than Linux.
package epoll
