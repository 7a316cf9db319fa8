package machine

import "sync"

// work counts what goes on in the background. Unlike a sync.WaitGroup it may grow from zero while it is waited for.
type work struct {
	mu    sync.Mutex
	count int
	none  chan struct{} // closed when count falls to zero
}

func (w *work) add(delta int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.count == 0 {
		w.none = make(chan struct{})
	}
	if w.count += delta; w.count == 0 {
		close(w.none)
	}
}

func (w *work) spawn(do func()) {
	w.add(1)
	go func() {
		defer w.add(-1)
		do()
	}()
}

func (w *work) wait() {
	w.mu.Lock()
	none := w.none
	w.mu.Unlock()
	if none != nil {
		<-none
	}
}
