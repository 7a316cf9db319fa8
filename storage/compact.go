package storage

import (
	"agentenv/layer"
)

const (
	// deepStack is how many layers that could be absorbed make a stack deep.
	deepStack = 8
	// smallLayer is what any layer counts as, at least: a request costs as much as that many bytes.
	smallLayer = 256 << 10
	// A commit waits for what it absorbs. Unless the stack is deep, that is at most
	// cheapBytes or cheapFactor times its own size.
	cheapBytes  = 256 << 20
	cheapFactor = 8
)

// compact returns top merged with as many layers below it as are worth writing
// again, and that number. below is nearest first, and is opened as far as need be.
//
// A layer is absorbed if what still shows of it is at most twice what lies above,
// so sizes double down a stack and a byte is rewritten once for each doubling. A
// run of layers is absorbed if a third of it is hidden. A layer that others also
// stand on would be stored twice, so it is left alone until the stack is deep.
func compact(top layer.Layer, below []Below, open func(Layer) (layer.Layer, error)) (best layer.Layer, absorbed int, err error) {
	deep := len(below) >= deepStack
	own := dataBytes(top)
	best, merged, size, stored, doubling := top, top, own, own, true
	for i, b := range below {
		if b.Common && !deep {
			break
		}
		lower, err := open(b.Layer)
		if err != nil {
			return nil, 0, err
		}
		merged = layer.NewStack(top.Size(), lower, merged)
		above := size
		if size = dataBytes(merged); !deep && size > max(cheapBytes, cheapFactor*own) {
			break
		}
		if b.Common {
			stored += size - above // absorbing it frees nothing
		} else {
			stored += dataBytes(lower)
		}
		if doubling = doubling && size <= 3*max(above, smallLayer) || 2*stored >= 3*size; doubling {
			best, absorbed = merged, i+1
		}
	}
	return best, absorbed, nil
}

func dataBytes(l layer.Layer) (n int64) {
	for _, e := range l.Extents() {
		if !e.Zero {
			n += e.Length
		}
	}
	return n
}
