package repo

// What tests reach inside for.
var (
	StaleAfter = &staleAfter
	ListPage   = &listPage
)

const PartSize = partSize
