package qemu

// spareRanges bounds time alone. QEMU's mapping stays whole, but for each range it asks
// the memory file to punch a hole, which changes no byte and costs a round trip.
const spareRanges = 16384

func (v *vm) SpareRanges() (int, error) { return spareRanges, nil }
