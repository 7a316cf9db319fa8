// Package cluster is what a cluster's processes say to each other.
//
//	client ──▶ gateway ──────────▶ node ◀──── asks for reports ──── scheduler
//	              └── where is a new sandbox to go? ──────────────────▲
//
// A sandbox's id begins with that of the node that made it, so most are found with no table.
// etcd has the members, the sandboxes that have moved, and the durable pauses that any node may take.
//
// Invariants:
//   - A sandbox has one owner. Only one that is paused, durable and on offer changes it, by compare-and-swap.
//   - A node withdraws an offer before it runs, changes or deletes the sandbox.
//   - Schedulers and gateways hold nothing that cannot be had again from etcd and the nodes.
//   - A node that is asked about a sandbox which has lately left it passes the request on.
package cluster

import (
	"crypto/sha256"
	"encoding/binary"
	"time"

	"agentenv/internal/ident"
	"agentenv/team"
	"agentenv/vmm"
)

// The ports that a node and a scheduler serve the cluster on, unless they are told otherwise.
const (
	NodePort      = 8001
	SchedulerPort = 9090
)

// A sandbox's id is its home's tag, and then 80 random bits.
const (
	tagLength = 8
	idLength  = tagLength + 16
)

// Tag is the part of a node's id that begins those of its sandboxes. No two members have the same.
func Tag(node string) string { return node[:min(tagLength, len(node))] }

// NewID makes the id of a sandbox that is born on a node.
func NewID(node string) string { return Tag(node) + ident.New()[:idLength-tagLength] }

// Home is the tag of the node that made a sandbox. It is empty for one that was made outside a cluster.
func Home(sandbox string) string {
	if len(sandbox) != idLength {
		return ""
	}
	return sandbox[:tagLength]
}

// Source stands for a team's template or image. A node that has lately started one has its data near.
type Source uint64

// SourceOf takes a template or an image as a request names it.
func SourceOf(team, name string) Source {
	sum := sha256.Sum256([]byte(team + "\x00" + name))
	return Source(binary.BigEndian.Uint64(sum[:]) | 1) // zero is none
}

// Headers between a gateway and a node. A gateway passes on none that begins with HeaderPrefix.
const (
	HeaderPrefix = "Aenv-"
	// HeaderSource is a create's Source, in hex.
	HeaderSource = "Aenv-Source"
	// HeaderDomain is what sandboxes' host names end in at the gateway.
	HeaderDomain = "Aenv-Domain"
	// HeaderMayRefuse says that there are other nodes to try, so this one is not to wait for memory.
	HeaderMayRefuse = "Aenv-May-Refuse"
	// HeaderRefused is on a 503 that changed nothing, and that another node may not give.
	HeaderRefused = "Aenv-Refused"
	// HeaderNeeds comes with it if the node cannot restore the snapshot. It is a vmm.Needs, in JSON.
	HeaderNeeds = "Aenv-Needs"
)

// The routes that only members may call. Each is a POST of JSON, and answers with JSON.
const (
	// RouteReport takes a ReportRequest, and gives a Report.
	RouteReport = "/cluster/report"
	// RouteTake takes a TakeRequest. After a 200 the sandbox is that node's.
	RouteTake = "/cluster/take"
	// RouteForks starts some of a fork's children.
	RouteForks = "/cluster/forks"
	// RouteIdentify takes a Caller with its Key, and gives it with its Team, or a 401.
	RouteIdentify = "/cluster/identify"
	// RouteReload has keys and quotas read again.
	RouteReload = "/cluster/reload"
	// RouteSigner takes a Signed with its URL, and gives it with its Sandbox, if that is on this node.
	RouteSigner = "/cluster/signer"
	// RoutePlace is a scheduler's. It takes a list of PlaceRequests, and gives a Placement for each.
	RoutePlace = "/cluster/place"
)

// Use is what each team that has a quota counts for.
type Use map[string]map[team.Resource]int

// ReportRequest is a scheduler's question to a node.
type ReportRequest struct {
	// Known is the Generation of the last Holdings that it was given.
	Known uint64 `json:"known,omitempty"`
	// Elsewhere is the sum of the other nodes' Used. It is nil until the scheduler has asked them all.
	Elsewhere Use `json:"elsewhere"`
}

// Report is how a node is now.
type Report struct {
	MemoryBytes int64 `json:"memoryBytes"`
	// FreeBytes is what starts may take before the next has to wait.
	FreeBytes int64   `json:"freeBytes"`
	CPUs      int     `json:"cpus"`
	IdleCPUs  float64 `json:"idleCPUs"`
	// StartBytes is what a start of the default shape is taken to need.
	StartBytes int64 `json:"startBytes"`

	Running int `json:"running"`
	Paused  int `json:"paused"`
	Lost    int `json:"lost"`
	Used    Use `json:"used,omitempty"`

	// Draining says that it takes no sandbox, and Stuck why the last that was to leave did not.
	Draining bool   `json:"draining,omitempty"`
	Stuck    string `json:"stuck,omitempty"`

	// Holdings is left out if it is the one that was Known.
	Holdings *Holdings `json:"holdings,omitempty"`
}

// Holdings is the part of a report that seldom changes.
type Holdings struct {
	Generation uint64        `json:"generation"`
	Abilities  vmm.Abilities `json:"abilities"`
	// Cached are the sources whose data is in its cache, and Warm those of them with a guest in its pool.
	Cached []Source `json:"cached,omitempty"`
	Warm   []Source `json:"warm,omitempty"`
}

// PlaceRequest asks where sandboxes are to go.
type PlaceRequest struct {
	Source Source `json:"source,omitempty"`
	// Needs, if it is known, rules out the nodes that lack it. A scheduler remembers it of the source.
	Needs vmm.Needs `json:"needs,omitzero"`
	// Count is zero for one.
	Count int `json:"count,omitempty"`
	// Not are nodes that have refused, or that the sandboxes are to leave.
	Not []string `json:"not,omitempty"`
}

// Placement has no share if no node will do. If the nodes that will are short of memory, it names them all the same.
type Placement struct {
	Shares []Share `json:"shares"`
	// Unsure says that a node which might do has not answered this scheduler, which may be the one that is cut off.
	Unsure bool `json:"unsure,omitempty"`
}

// Share is one node's part of a placement.
type Share struct {
	Node  string `json:"node"`
	Count int    `json:"count"`
}

// TakeRequest asks a node to take a sandbox that another has on offer.
type TakeRequest struct {
	Sandbox string `json:"sandbox"`
	From    string `json:"from"`
}

// Caller is an API key and its team, which for the operator is empty.
type Caller struct {
	Key  string `json:"key,omitempty"`
	Team string `json:"team"`
}

// Signed is a request for /files that names no sandbox.
type Signed struct {
	Method  string `json:"method"`
	URL     string `json:"url"`
	Sandbox string `json:"sandbox,omitempty"`
}

// NodeView is a node as GET /nodes gives it.
type NodeView struct {
	ID      string `json:"nodeID"`
	Host    string `json:"host"`
	Address string `json:"address"`
	// Status is ready, draining, unreachable or dead.
	Status string `json:"status"`
	// The rest is from its last report, if there has been one.
	ReportedAt  time.Time           `json:"reportedAt,omitzero"`
	MemoryBytes int64               `json:"memoryBytes"`
	FreeBytes   int64               `json:"freeBytes"`
	CPUs        int                 `json:"cpuCount"`
	IdleCPUs    float64             `json:"idleCPUs"`
	Running     int                 `json:"running"`
	Paused      int                 `json:"paused"`
	Lost        int                 `json:"lost"`
	VMMs        map[string][]string `json:"vmms,omitempty"`
	Stuck       string              `json:"stuck,omitempty"`
	// Drained says that it knows that it is draining, and has no running or paused sandbox.
	Drained bool `json:"drained,omitempty"`
}
