package client

import (
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

func TestNodesAreListed(t *testing.T) {
	const nodes = `[{"nodeID":"a","host":"one","address":"h:1","status":"draining","drained":true,"reportedAt":"2030-01-01T00:00:00Z",` +
		`"memoryBytes":4294967296,"freeBytes":1073741824,"cpuCount":8,"idleCPUs":2.5,"lost":3},{"nodeID":"b","host":"two","address":"h:2","status":"unreachable"}]`
	server := routes{"GET /nodes": says(nodes)}
	out, err := server.run(t, "node", "ls", "-o", "table")
	must(t, err)
	_, rows, _ := strings.Cut(out, "\n")
	equal(t, strings.Join(strings.Fields(rows), " "), "a one h:1 drained 0 0 3 1.0 GiB of 4.0 GiB 2.5 of 8 b two h:2 unreachable - - - - -")
	out, err = server.run(t, "node", "ls", "--json")
	must(t, err)
	equal(t, strings.Join(strings.Fields(out), ""), nodes)
}

func TestASingleServerHasNoNodes(t *testing.T) {
	single := routes{"/nodes": http.NotFound, "/nodes/": http.NotFound}
	for _, args := range [][]string{{"ls"}, {"drain", "a"}, {"undrain", "a"}, {"dead", "a"}, {"rm", "a"}} {
		_, err := single.run(t, append([]string{"node"}, args...)...)
		failsWith(t, err, "is a single server")
	}
	_, err := routes{"GET /nodes": says("[]"), "DELETE /nodes/a": func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, `{"message":"the cluster has no node a"}`, http.StatusNotFound)
	}}.run(t, "node", "rm", "a")
	failsWith(t, err, "the cluster has no node a")
	_, err = routes{}.run(t, "node", "rm", "..")
	failsWith(t, err, "names no node")
}

func TestADrainIsWaitedFor(t *testing.T) {
	defer func(poll, patience time.Duration) { drainPoll, drainPatience = poll, patience }(drainPoll, drainPatience)
	drainPoll = time.Millisecond
	const busy = `{"nodeID":"abc","status":"draining","running":2}`
	// The last reply is repeated, and an empty one is a scheduler that is down.
	drain := func(replies ...string) (int, error) {
		var asked atomic.Int64
		_, err := routes{"POST /nodes/host/drain": says(busy), "GET /nodes/abc": func(w http.ResponseWriter, r *http.Request) {
			reply := replies[min(int(asked.Add(1)), len(replies))-1]
			if reply == "" {
				w.WriteHeader(http.StatusServiceUnavailable)
			}
			says(reply)(w, r)
		}}.run(t, "node", "drain", "host", "--wait")
		return int(asked.Load()), err
	}
	asked, err := drain(busy, "", `{"nodeID":"abc","status":"unreachable"}`, `{"nodeID":"abc","status":"draining","drained":true}`)
	must(t, err)
	equal(t, asked, 4)

	drainPatience = 5 * time.Millisecond
	for reply, want := range map[string]string{`{"nodeID":"abc","status":"dead"}`: "declared dead", `{"nodeID":"abc","status":"ready"}`: "called off", "": "no word of abc"} {
		_, err := drain(busy, reply)
		failsWith(t, err, want)
	}
	_, err = routes{"POST /nodes/host/drain": says(busy)}.run(t, "node", "drain", "host")
	must(t, err)
}
