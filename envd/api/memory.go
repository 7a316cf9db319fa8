package api

// The control routes that give memory back to the host.
const (
	// RouteReclaim takes a Reclaim, and answers 200 and a Reclaimed once the guest has
	// freed what it can. Its kernel reports those pages over the next half minute.
	RouteReclaim = "/aenv/reclaim"
	// RouteSettle answers once the kernel has reported its large blocks of free
	// memory, or has stopped gaining on them. It frees nothing.
	RouteSettle = "/aenv/settle"
)

// Reclaim asks a guest to free its caches and to report even small pieces of free memory.
type Reclaim struct {
	// Ranges bounds the number of those pieces. The largest go first.
	Ranges int `json:"ranges"`
}

// Reclaimed is the guest's account of its caches, in bytes.
type Reclaimed struct {
	Dropped int64 `json:"dropped"`
	// Dirty could not be dropped, and can be once it has been written back.
	Dirty int64 `json:"dirty"`
}
