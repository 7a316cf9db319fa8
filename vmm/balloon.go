package vmm

// Balloon is the part of a VM that gives memory back. Every guest has a balloon
// device, to which it reports its free pages for the VMM to discard. The balloon
// is never inflated, so a guest has all its memory whenever it wants it.
type Balloon interface {
	// SpareRanges is how many more separate ranges the VMM can safely discard.
	// It may be called at any time.
	SpareRanges() (int, error)
}
