package layer

import (
	"errors"
	"fmt"
)

// WriteAt writes p, at any alignment. Sectors that the head already holds are
// rewritten in place and take no more of the quota.
func (v *Volume) WriteAt(p []byte, off int64) (int, error) {
	if err := v.update(change{off: off, n: int64(len(p)), data: p}); err != nil {
		return 0, err
	}
	return len(p), nil
}

// Zero makes n bytes at off read as zeros. Whole sectors take none of the quota,
// and give none back.
func (v *Volume) Zero(off, n int64) error {
	return v.update(change{off: off, n: n})
}

// change is n new bytes at off: data, or zeros if data is nil.
type change struct {
	off, n int64
	data   []byte
}

// split returns the first n bytes of c, or all of a shorter c, and the rest.
func (c change) split(n int64) (first, rest change) {
	n = min(n, c.n)
	first, rest = change{off: c.off, n: n}, change{off: c.off + n, n: c.n - n}
	if c.data != nil {
		first.data, rest.data = c.data[:n], c.data[n:]
	}
	return first, rest
}

func (v *Volume) update(c change) error {
	if c.off < 0 || c.n < 0 || c.n > v.Size()-c.off {
		return fmt.Errorf("write of %d bytes at %d is outside a volume of %d", c.n, c.off, v.Size())
	}
	if c.n == 0 {
		return nil
	}
	sectors := span{off: roundDown(c.off, sectorSize), end: roundUp(c.off+c.n, sectorSize)}
	v.writing.lock(sectors)
	defer v.writing.unlock(sectors)

	// Completing the edges may wait for a lower layer, so it comes before the gate.
	front, rest := c.split(roundUp(c.off, sectorSize) - c.off)
	body, back := rest.split(roundDown(rest.n, sectorSize))
	err := errors.Join(v.complete(&front), v.complete(&back))

	v.gate.RLock()
	defer v.gate.RUnlock()
	if v.head == nil {
		return errVolumeClosed
	}
	for _, part := range [...]change{front, body, back} {
		if err == nil {
			err = v.apply(part)
		}
	}
	if err == nil {
		return nil
	}
	// This is still inside the gate, so no cut can take half of the write.
	failure := fmt.Errorf("write %d bytes at %d: %w", c.n, c.off, err)
	v.failure.CompareAndSwap(nil, &failure)
	return failure
}

// complete turns a change to part of a sector into a change to all of it.
func (v *Volume) complete(c *change) error {
	if c.n == 0 {
		return nil
	}
	whole := change{off: roundDown(c.off, sectorSize), n: sectorSize, data: make([]byte, sectorSize)}
	if err := v.fill(whole.data, whole.off); err != nil {
		return err
	}
	part := whole.data[c.off-whole.off:][:c.n]
	clear(part)
	copy(part, c.data)
	*c = whole
	return nil
}

// apply makes a change to whole sectors. Data reaches the file before the index
// points at it, so a concurrent read sees the old bytes or the new.
func (v *Volume) apply(c change) error {
	for c.n > 0 {
		s, current, err := v.place(c)
		if err != nil {
			return err
		}
		var part change
		if part, c = c.split(s.len()); !s.zero {
			if _, err := v.head.file.WriteAt(part.data, s.pos); err != nil {
				return err
			}
		}
		if !current {
			v.publish(s)
		}
	}
	return nil
}

// place returns the span that the start of c becomes, and whether the index has it already.
func (v *Volume) place(c change) (s span, current bool, err error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	zero := c.data == nil
	s, mapped := v.head.index.at(c.off, c.off+c.n)
	if mapped && s.zero == zero {
		return s, true, nil
	}
	if v.head.index.Len() >= maxHeadSpans {
		return s, false, fmt.Errorf("%d separate ranges written: %w", maxHeadSpans, ErrQuota)
	}
	if s.zero = zero; !zero && s.pos == noPos {
		s.pos, err = v.head.allocate(s)
	}
	return s, false, err
}

func (v *Volume) publish(s span) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.head.index.set(s)
	v.owners.set(span{off: s.off, end: s.end, pos: noPos, src: int32(len(v.cuts))})
}
