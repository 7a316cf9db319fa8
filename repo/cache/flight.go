package cache

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"agentenv/layer"
)

// attempts is how often bytes that fail verification are fetched.
const attempts = 3

// span is the chunks [first, end).
type span struct{ first, end int64 }

func spanOf(r layer.Range) span { return span{r.Offset / chunkSize, chunksIn(r.Offset + r.Length)} }

func (s span) all() []int64 { return s.appendTo(nil) }

func (s span) appendTo(numbers []int64) []int64 {
	for n := s.first; n < s.end; n++ {
		numbers = append(numbers, n)
	}
	return numbers
}

// flight is one request for neighbouring chunks, which all who want them share.
type flight struct {
	span
	guess bool // no read had asked for it
	done  chan struct{}
	data  []byte  // set before done is closed
	errs  []error // likewise, for each chunk
}

type flightSet map[int64]*flight

func (fl *flight) ended() bool {
	select {
	case <-fl.done:
		return true
	default:
		return false
	}
}

func (fl *flight) chunk(n int64) []byte {
	rest := fl.data[(n-fl.first)*chunkSize:]
	return rest[:min(len(rest), chunkSize)]
}

// Start is a layer.Source's.
func (f *chunks) Start(ranges []layer.Range) {
	var wanted []int64
	for _, r := range ranges {
		wanted = spanOf(r).appendTo(wanted)
	}
	slices.Sort(wanted)
	if !f.cache.resting.Load() { // or they would be gone before they were read
		f.fetch(slices.Compact(wanted), false)
	}
}

// fetch sees to it that the wanted chunks, which ascend, are kept or on their
// way. It returns the flights of the latter.
func (f *chunks) fetch(wanted []int64, guess bool) flightSet {
	set, s, peers := flightSet{}, f.cache.slab.Load(), f.peers()
	var started []*flight
	var last *flight
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, n := range wanted {
		if fl := f.flights[n]; fl != nil {
			set[n] = fl
			continue
		}
		if s != nil {
			if _, _, kept := s.find(f.key(n)); kept {
				continue
			}
		}
		if last == nil || last.end != n || n-last.first == f.maxRun || peers != nil && n%stripeRun == 0 {
			last = &flight{span: span{first: n}, guess: guess, done: make(chan struct{})}
			started = append(started, last)
		}
		last.end, f.flights[n], set[n] = n+1, last, last
	}
	for _, fl := range started {
		go f.fly(fl, peers) // it ends with the layer's context, and touches nothing that may be gone by then
	}
	return set
}

func (f *chunks) fly(fl *flight, peers Peers) {
	if peers != nil {
		f.borrow(fl, peers)
	} else {
		f.download(f.ctx, fl)
		f.keep(fl, forSelf)
	}
	f.mu.Lock()
	for n := fl.first; n < fl.end; n++ {
		delete(f.flights, n)
	}
	f.mu.Unlock()
	close(fl.done)
}

// keep stores the chunks that a flight has brought.
func (f *chunks) keep(fl *flight, why purpose) {
	var keys []key
	for n := fl.first; n <= fl.end; n++ {
		if n < fl.end && fl.errs[n-fl.first] == nil {
			keys = append(keys, f.key(n))
		} else if len(keys) > 0 {
			to := n - fl.first
			f.cache.keep(keys, fl.data[(to-int64(len(keys)))*chunkSize:min(to*chunkSize, int64(len(fl.data)))], why)
			keys = nil
		}
	}
}

func (f *chunks) bytesIn(s span) int64 { return min(s.end*chunkSize, f.length) - s.first*chunkSize }

func (f *chunks) allocate(fl *flight) {
	fl.data, fl.errs = make([]byte, f.bytesIn(fl.span)), make([]error, fl.end-fl.first)
}

// download gives each chunk of a flight its bytes or its error.
func (f *chunks) download(ctx context.Context, fl *flight) {
	fl.errs = make([]error, fl.end-fl.first)
	missing := fl.all()
	for try := 0; try < attempts && len(missing) > 0; try++ {
		r := f.format.Stored(missing[0], missing[len(missing)-1]+1)
		stored := make([]byte, r.Length)
		if err := f.cache.request(ctx, f.object, stored, r.Offset); err != nil {
			for _, n := range missing {
				fl.errs[n-fl.first] = err
			}
			return
		}
		if fl.data == nil {
			fl.data = make([]byte, f.bytesIn(fl.span))
		}
		missing = slices.DeleteFunc(missing, func(n int64) bool {
			fl.errs[n-fl.first] = f.format.Decode(fl.chunk(n), n, stored, r.Offset)
			return fl.errs[n-fl.first] == nil
		})
	}
}

func (c *Cache) request(ctx context.Context, o Object, p []byte, off int64) error {
	if err := context.Cause(ctx); err != nil {
		return err
	}
	c.requests.Add(1)
	err := o.Fetch(ctx, p, off)
	if err == nil {
		c.fetched.Add(int64(len(p)))
	}
	return err
}

func (f *chunks) await(fl *flight, n int64, abort <-chan struct{}) ([]byte, error) {
	var err error
	select {
	case <-fl.done:
		if err = fl.errs[n-fl.first]; err == nil {
			return fl.chunk(n), nil
		}
	case <-f.ctx.Done():
	case <-abort:
		err = layer.ErrAborted
	}
	return nil, f.failure(cmp.Or(err, f.ctx.Err()))
}

// failure words the error, if any, of a fetch.
func (f *chunks) failure(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("fetch layer %s: %w", f.object.Name, cmp.Or(context.Cause(f.ctx), err))
}
