package api

import "time"

// DefaultPath is the PATH of a process that is given none.
const DefaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// EndWithProcessHeader, on a request to start a process, ends the stream when
// that process exits, even if its children still hold its output.
const EndWithProcessHeader = "Aenv-End-With-Process"

// The control routes that make and keep disks. A failure that is the input's
// fault is a 400, and a full disk a 507. A route with a tar answers only once it
// has read the body to its end, or has failed.
const (
	// RouteApply lays an uncompressed OCI layer, the body, over the disk, which is
	// unmounted again before the answer. It is refused after RouteRoot.
	RouteApply = "/aenv/apply"
	// RouteAdapt gives an image's disk what E2B programs count on and it lacks. It
	// is otherwise like RouteApply, with no body.
	RouteAdapt = "/aenv/adapt"
	// RouteFreeze freezes the root filesystem, answers 101, and thaws it when the
	// connection ends, so that no failure of the host leaves it frozen.
	RouteFreeze = "/aenv/freeze"
	// RouteCopy does a COPY step with the uncompressed tar of a build context that
	// is its body. Its query is ?copy= and a Copy in JSON.
	RouteCopy = "/aenv/copy"
	// RouteExport answers 200 and a tar of the absolute path or glob ?path=, for
	// RouteCopy in another guest with that path as its Source. Entries are relative
	// to /, but a glob's matches are gathered in its last plain directory, as Docker
	// gathers them. A glob with no match gives an empty tar, and a missing path a 400.
	// A later failure cuts the body off.
	RouteExport = "/aenv/export"
	// RouteUser adds the account ?name=, with a home, unless it exists or is a uid.
	// The name may have :group after it.
	RouteUser = "/aenv/user"
	// RouteWorkdir makes the absolute directory ?path=. The parts that were
	// missing belong to the default user.
	RouteWorkdir = "/aenv/workdir"
)

// Copy is a COPY step.
type Copy struct {
	// Source is relative to the tar's root. If it is a glob, the tar holds its matches.
	Source string `json:"source"`
	// Dest, if relative, starts at the default directory, or else the default user's home.
	Dest string `json:"dest"`
	// Owner is user[:group], by name or number. Empty is the default user.
	// One that is named also gets the tar's directories that exist below Dest.
	Owner string `json:"owner,omitempty"`
	// KeepOwner makes an empty Owner mean the numbers in the tar.
	KeepOwner bool `json:"keepOwner,omitempty"`
	// Mode is octal. Empty keeps the tar's modes.
	Mode string `json:"mode,omitempty"`
}

// RouteEvents is the control route that answers 200 and a JSON array of the
// guest's latest Events, oldest first, in at most MaxEventsBytes. They are
// forgotten when Init gives another sandbox id.
const RouteEvents = "/aenv/events"

// MaxEventsBytes bounds the body of RouteEvents' answer.
const MaxEventsBytes = 1 << 20

// Event is something that envd did for a user, such as starting a process.
type Event struct {
	Time    time.Time         `json:"time"`
	Level   string            `json:"level"` // debug, info, warn or error
	Message string            `json:"message"`
	Fields  map[string]string `json:"fields,omitempty"`
}
