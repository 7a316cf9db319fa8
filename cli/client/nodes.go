package client

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"agentenv/cli/internal/session"
	"agentenv/internal/e2b"
	"agentenv/internal/sleep"
)

// These are variables so that tests need not wait.
var (
	drainPoll = 500 * time.Millisecond
	// drainPatience is how long a drain is waited for with no word from the node.
	drainPatience = time.Minute
)

type node struct {
	ID                     string `json:"nodeID"`
	Host, Address, Status  string
	ReportedAt             time.Time
	MemoryBytes, FreeBytes int64
	CPUCount               int
	IdleCPUs               float64
	Running, Paused, Lost  int
	Stuck                  string
	Drained                bool
}

func (n node) id() string { return n.ID }

func (node) header() []string {
	return []string{"ID", "HOST", "ADDRESS", "STATUS", "RUNNING", "PAUSED", "LOST", "FREE MEMORY", "IDLE CPUS"}
}

func (n node) row() []string {
	row := []string{n.ID, n.Host, n.Address, n.Status}
	if n.Drained {
		row[3] = "drained"
	}
	if n.ReportedAt.IsZero() {
		return append(row, "-", "-", "-", "-", "-")
	}
	return append(row, strconv.Itoa(n.Running), strconv.Itoa(n.Paused), strconv.Itoa(n.Lost),
		session.Size(n.FreeBytes)+" of "+session.Size(n.MemoryBytes), fmt.Sprintf("%.1f of %d", n.IdleCPUs, n.CPUCount))
}

func (n node) String() string { return n.ID + " (" + n.Host + ")" }

// NodeCommand returns the command that looks after a cluster's nodes.
func NodeCommand() *cobra.Command {
	onOne := func(use, short, long string, run func(caller, string) error) *cobra.Command {
		return &cobra.Command{
			Use: use + " NODE", Short: short, Long: short + ".\n" + long + "\n\nNODE is a node's id, its first 8 characters or more, or its host's name.",
			Args: takes(1, 1), ValidArgsFunction: completeFirst(nodeIDs),
			RunE: calling(func(c caller, args []string) error { return run(c, args[0]) }),
		}
	}
	var wait bool
	drain := onOne("drain", "Move a node's sandboxes to others, and give it no more",
		"Running ones are paused and resumed, and keep their ids and tokens. Interrupting --wait does not stop the drain.",
		func(c caller, name string) error { return c.drain(name, wait) })
	drain.Flags().BoolVar(&wait, "wait", false, "return once the node has no sandbox left")
	remove := onOne("rm", "Take a node that has stopped out of the cluster",
		"It counts as dead from then on. Its durable paused sandboxes must have moved first.", caller.removeNode)
	remove.Aliases = []string{"delete"}
	return family(
		&cobra.Command{Use: "node", Short: "List, drain and remove a cluster's nodes"},
		listNodesCommand(), drain,
		onOne("undrain", "Let a node take sandboxes again", "Those that have left it stay where they are.", caller.undrain),
		onOne("dead", "Give up a node that is down, and all that was running on it",
			"Its durable paused sandboxes move to other nodes at once. If it comes back, it stops what it ran and joins again.", caller.declareDead),
		remove,
	)
}

func listNodesCommand() *cobra.Command {
	cmd := listing(&cobra.Command{Short: "List the nodes, as they last reported"}, caller.nodes)
	asJSON := cmd.Flags().Bool("json", false, "print JSON, as --output json does")
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if *asJSON {
			return cmd.Flags().Set("output", "json")
		}
		return nil
	}
	return cmd
}

func statusOf(err error) int {
	if reply, ok := errors.AsType[*e2b.Error](err); ok {
		return reply.Code
	}
	return 0
}

var errNoCluster = errors.New("no cluster's gateway")

func (c caller) nodes() (nodes []whole[node], err error) {
	err = c.Call(c.ctx, http.MethodGet, "/nodes", nil, &nodes)
	if statusOf(err) == http.StatusNotFound {
		return nil, fmt.Errorf("%s is a single server, and %w: it has no nodes", c.URL, errNoCluster)
	}
	return nodes, err
}

func nodeIDs(c caller) ([]cobra.Completion, error) {
	found, err := c.nodes()
	return column(found, func(n node) cobra.Completion {
		return cobra.CompletionWithDesc(n.ID, session.Printable(n.Host+", "+n.Status))
	}), err
}

// onNode calls one of a node's routes.
func (c caller) onNode(method, name, route string, out any) error {
	if name == "" || name == "." || name == ".." {
		return fmt.Errorf("%q names no node; `aenv node ls` lists them", name)
	}
	err := c.Call(c.ctx, method, "/nodes/"+url.PathEscape(name)+route, nil, out)
	if statusOf(err) == http.StatusNotFound {
		if _, err := c.nodes(); errors.Is(err, errNoCluster) {
			return err
		}
	}
	return err
}

func (c caller) drain(name string, wait bool) error {
	var n node
	if err := c.onNode(http.MethodPost, name, "/drain", &n); err != nil {
		return err
	}
	if !wait {
		c.note("%s is to drain; `aenv node ls` shows what it has left.", n)
		return nil
	}
	for said, heard := "", time.Now(); !n.Drained; {
		progress := fmt.Sprintf("%s has %d running and %d paused.", n, n.Running, n.Paused)
		switch n.Status {
		case "dead":
			return fmt.Errorf("%s has been declared dead, so there is nothing to wait for", n)
		case "draining":
			if heard = time.Now(); n.Stuck != "" {
				progress += " One cannot leave yet: " + n.Stuck
			}
		case "ready": // a scheduler may be a moment behind the one that was told
			if time.Since(heard) > 10*drainPoll {
				return fmt.Errorf("the drain of %s has been called off", n)
			}
			progress = said
		default:
			if time.Since(heard) > drainPatience {
				return fmt.Errorf("there is no word of %s; it will drain when it is back, and `aenv node dead` gives it up", n)
			}
			progress = fmt.Sprintf("There is no word of %s.", n)
		}
		if progress != said {
			c.note("%s", progress)
			said = progress
		}
		if !sleep.For(c.ctx, drainPoll) {
			c.note("The drain goes on; `aenv node undrain` calls it off.")
			return c.ctx.Err()
		}
		next := node{ID: n.ID, Host: n.Host}
		if err := c.onNode(http.MethodGet, n.ID, "", &next); statusOf(err)/100 == 4 { // anything else may pass
			return err
		}
		n = next
	}
	c.note("%s is drained, and takes no sandbox until `aenv node undrain`.", n)
	return nil
}

func (c caller) undrain(name string) error {
	return c.onNode(http.MethodDelete, name, "/drain", nil)
}

func (c caller) declareDead(name string) error {
	var n node
	if err := c.onNode(http.MethodPost, name, "/dead", &n); err != nil {
		return err
	}
	c.note("%s is dead. Its running sandboxes, and pauses that were not yet durable, are given up. Durable paused ones move to other nodes.", n)
	if !n.ReportedAt.IsZero() {
		c.note("When it last reported, at %s, it had %d running and %d paused.", localTime(n.ReportedAt), n.Running, n.Paused)
	}
	return nil
}

func (c caller) removeNode(name string) error { return c.onNode(http.MethodDelete, name, "", nil) }
