package client

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"agentenv/cli/internal/session"
	"agentenv/internal/e2b"
)

func TestListWarnsOnceOfUnreachableNodes(t *testing.T) {
	t.Setenv("E2B_API_KEY", "key")
	t.Setenv("E2B_API_URL", routes{"GET /v2/sandboxes": func(w http.ResponseWriter, r *http.Request) {
		if r.FormValue("nextToken") == "" {
			w.Header().Set("X-Next-Token", "more")
		}
		w.Header().Set(e2b.HeaderUnreachable, "one,two")
		fmt.Fprint(w, `[{"sandboxID":"a"}]`)
	}}.serve(t))
	root := &cobra.Command{Use: "aenv"}
	root.AddCommand(listCommand())
	session.AddFlags(root)
	var out, warnings strings.Builder
	root.SetOut(&out)
	root.SetErr(&warnings)
	root.SetArgs([]string{"ls", "-q"})
	must(t, root.ExecuteContext(t.Context()))
	equal(t, out.String(), "a\na\n")
	equal(t, warnings.String(), "warning: this leaves out nodes that are unreachable: one,two\n")
}
