package template

import (
	"cmp"
	"crypto/sha256"
	"encoding/base32"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"agentenv/sandbox/lineage"
	"agentenv/snapshot"
)

var (
	validID = regexp.MustCompile(`^[a-z2-7]{20}$`)
	baseID  = IDOf(Base)
)

// IDOf is the id of the template that has this name, which lets either find it with one read.
func IDOf(name string) string {
	sum := sha256.Sum256([]byte(Namespace + "/" + name))
	return strings.ToLower(base32.StdEncoding.EncodeToString(sum[:])[:20])
}

// record is a template as it is stored.
type record struct {
	About
	Tags map[string]Build `json:"tags"`
	// Earlier are builds that have lost their tags, oldest first. Clients that pin
	// a build by its id can still use them.
	Earlier []Build `json:"earlier,omitempty"`
}

// About is what all of a template's tags have in common.
type About struct {
	ID      string    `json:"id"`
	Name    string    `json:"name,omitempty"`
	Public  bool      `json:"public,omitempty"`
	Created time.Time `json:"created"`
	Builds  int       `json:"builds"` // ever made of it
}

// Build is what one tag stands for.
type Build struct {
	BuildID string `json:"buildID"`
	snapshot.Pointer
	CreatedAt time.Time `json:"createdAt"`
	// Sandbox is what it is a snapshot of. Recipe identifies what a built-in one was made from.
	Sandbox string `json:"sandbox,omitempty"`
	Recipe  string `json:"recipe,omitempty"`
	// Ancestors is that sandbox's lineage at the time.
	Ancestors lineage.Path `json:"ancestors,omitempty"`
	// Startup is what was started in it, and is started again in a template that is built on it.
	Startup Startup `json:"startup,omitzero"`
	// LastStep, if it was built, is the highest layer that its base and its steps made.
	// The top one is new at each build, and has nothing of the user's but what Startup wrote.
	LastStep string `json:"lastStep,omitempty"`
	// Unadapted says that those layers lack what E2B programs count on, which the next one adds.
	Unadapted bool `json:"unadapted,omitempty"`
}

// Startup is a command that a template has running, and one that says when it is ready.
type Startup struct {
	Start string `json:"start,omitempty"`
	Ready string `json:"ready,omitempty"`
}

// Title is the name, or else the id.
func (t record) Title() string { return cmp.Or(t.Name, t.ID) }

// Pointers has one for each build.
func (t record) Pointers() (pointers []snapshot.Pointer) {
	for _, build := range t.builds() {
		pointers = append(pointers, build.Pointer)
	}
	return pointers
}

func (t record) builds() []Build {
	return slices.AppendSeq(slices.Clone(t.Earlier), maps.Values(t.Tags))
}

// build finds a tag, or else the id of a build or of its fallback.
func (t record) build(tag string) (Build, bool) {
	if build, ok := t.Tags[tag]; ok {
		return build, true
	}
	for _, build := range t.builds() {
		switch tag {
		case build.BuildID:
			return build, true
		case build.Fallback:
			return Build{BuildID: tag, Pointer: snapshot.Pointer{Snapshot: tag}, CreatedAt: build.CreatedAt}, true
		}
	}
	return Build{}, false
}
