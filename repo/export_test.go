package repo

// What tests reach inside for.
var (
	StaleAfter = &staleAfter
	ListPage   = &listPage
)

const PartSize = partSize

func Stuck(r *Repo) int32 { return r.backend.(*posix).stuck.Load() }

// OwnerPrefix begins the names of r's unfinished writes.
func OwnerPrefix(r *Repo) string { return r.owner }
