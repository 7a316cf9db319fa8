package repo_test

import (
	"testing"

	"agentenv/internal/format"
	"agentenv/repo"
	"agentenv/repo/repotest"
)

func TestANewerRepositoryIsRefused(t *testing.T) {
	for name, config := range map[string]func(*testing.T) repo.Config{
		"posix_fs": func(t *testing.T) repo.Config { return repo.Config{Dir: t.TempDir()} },
		"oss":      func(t *testing.T) repo.Config { return repotest.New(t).Config() },
	} {
		t.Run(name, func(t *testing.T) {
			cfg := config(t)
			r := open(t, cfg)
			holds(t, r, "meta", "format", format.Mark(1))
			put(t, r, "meta", "format", format.Mark(2))
			_, err := repo.Open(t.Context(), cfg)
			is(t, err, format.ErrNewer)
			is(t, r.CheckFormat(t.Context()), format.ErrNewer)
			holds(t, r, "meta", "format", format.Mark(2))
		})
	}
}

func TestOSSLeavesANewerNote(t *testing.T) {
	r := repotest.New(t).Open(t)
	newer, damaged := repo.OwnerPrefix(r)+"newer", repo.OwnerPrefix(r)+"damaged"
	put(t, r, "tmp", newer, format.Mark(2))
	put(t, r, "tmp", damaged, []byte("{"))
	must(t, r.DiscardPartial(t.Context()))
	if left := names(t, r, "tmp", ""); len(left) != 1 || left[0] != newer {
		t.Fatalf("%v are left", left)
	}
}
