// Package osthread runs code that changes its thread for good, such as by
// entering a namespace, on a thread that is thrown away afterwards.
package osthread

import "runtime"

// The runtime cannot discard the main thread, and /proc/self describes it, so
// it is kept for the main goroutine.
func init() { runtime.LockOSThread() }

// Run calls fn on a thread that nothing else will use again.
func Run(fn func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread() // never unlocked: the thread ends with the goroutine
		done <- fn()
	}()
	return <-done
}
