package team

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"agentenv/internal/format"
	"agentenv/internal/ident"
	"agentenv/internal/testenv"
	"agentenv/repo"
)

var must = testenv.Must

func tryOpen(t testing.TB, dir string) (*Registry, error) {
	from, err := repo.Open(t.Context(), repo.Config{Dir: dir, Owner: ident.New()})
	must(t, err)
	return Open(t.Context(), from)
}

func open(t testing.TB, dir string) *Registry {
	r, err := tryOpen(t, dir)
	must(t, err)
	t.Cleanup(r.Close)
	return r
}

func stored(dir string) string { return filepath.Join(dir, string(repo.Teams), objectName) }

func TestAKeyIsStoredAsItsHashUntilItIsRevoked(t *testing.T) {
	dir := t.TempDir()
	r := open(t, dir)
	key, secret, err := r.CreateKey(t.Context(), "red", "a trainer")
	must(t, err)
	_, kept, err := r.CreateKey(t.Context(), "red", "")
	must(t, err)
	must(t, r.SetQuota(t.Context(), "red", map[Resource]*int{Running: new(0), Paused: new(5), CPUs: new(1)}))
	must(t, r.SetQuota(t.Context(), "red", map[Resource]*int{CPUs: nil}))
	data, err := os.ReadFile(stored(dir))
	must(t, err)
	if !IsSecret([]byte(secret)) || strings.Contains(string(data), secret[4:20]) {
		t.Fatalf("the key %s is stored as %s", secret, data)
	}
	for _, r := range []*Registry{r, open(t, dir)} {
		if found, ok := r.Authenticate([]byte(secret)); !ok || found != key {
			t.Errorf("the key is taken for %+v, want %+v", found, key)
		}
		hash := hashOf([]byte(secret))
		for _, wrong := range []string{"", key.ID, secret + "0", secret[:len(secret)-1], string(hash[:])} {
			if _, ok := r.Authenticate([]byte(wrong)); ok {
				t.Errorf("%q is taken for a key", wrong)
			}
		}
		if got := fmt.Sprint(r.Quota("red")); got != "map[pausedSandboxes:5 runningSandboxes:0]" {
			t.Errorf("the quota is %s", got)
		}
	}

	_, err = r.Revoke(t.Context(), key.ID)
	must(t, err)
	for _, r := range []*Registry{r, open(t, dir)} {
		_, revokedWorks := r.Authenticate([]byte(secret))
		if _, keptWorks := r.Authenticate([]byte(kept)); revokedWorks || !keptWorks {
			t.Errorf("the revoked key works: %v; the other: %v", revokedWorks, keptWorks)
		}
	}
	if _, err := r.Revoke(t.Context(), key.ID); !errors.Is(err, ErrNoKey) {
		t.Errorf("a second revocation gave %v", err)
	}
}

func TestNodesThatShareARepositoryShareKeys(t *testing.T) {
	dir := t.TempDir()
	nodes, secrets := []*Registry{open(t, dir), open(t, dir)}, make([]string, 16)
	var creating sync.WaitGroup
	for i := range secrets {
		creating.Go(func() {
			var err error
			if _, secrets[i], err = nodes[i%2].CreateKey(t.Context(), "red", ""); err != nil {
				t.Error(err)
			}
		})
	}
	creating.Wait()
	for i, secret := range secrets {
		testenv.Eventually(t, func() error {
			if _, ok := nodes[1-i%2].Authenticate([]byte(secret)); !ok {
				return fmt.Errorf("key %d is not known to the other node", i)
			}
			return nil
		})
	}
}

func TestAnUnreadableObjectChangesNoKey(t *testing.T) {
	newer, err := format.Seal(document{Version: formatVersion + 1})
	must(t, err)
	for want, data := range map[string][]byte{"upgrade aenv": newer, "damaged": []byte(`{"version":1}`)} {
		dir := t.TempDir()
		r := open(t, dir)
		_, secret, err := r.CreateKey(t.Context(), "red", "")
		next := filepath.Join(t.TempDir(), "next") // the registry may read at any moment, and no object means no keys
		must(t, errors.Join(err, os.WriteFile(next, data, 0o600), os.Rename(next, stored(dir))))
		_, openErr := tryOpen(t, dir)
		_, _, createErr := r.CreateKey(t.Context(), "blue", "")
		for _, err := range []error{openErr, createErr, r.Reload(t.Context())} {
			if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), objectName) {
				t.Errorf("got %v, want %q and the object's name", err, want)
			}
		}
		if _, ok := r.Authenticate([]byte(secret)); !ok {
			t.Error("a key stopped working")
		}
	}
}

func TestBadNamesAreRefused(t *testing.T) {
	r := open(t, t.TempDir())
	for _, name := range []string{Operator, "operator", "Red", "-a", "a.b", "a/b", "a\n", strings.Repeat("a", 33)} {
		if _, _, err := r.CreateKey(t.Context(), name, ""); !errors.Is(err, ErrInvalid) {
			t.Errorf("a team called %q gave %v", name, err)
		}
	}
	if err := r.SetQuota(t.Context(), "red", nil); !errors.Is(err, ErrNoTeam) || len(r.Names()) > 0 {
		t.Errorf("a quota for no team gave %v, and there are teams %v", err, r.Names())
	}
}

func TestTheShapeOfAKey(t *testing.T) {
	digits := strings.Repeat("0f", 16)
	for text, want := range map[string]bool{
		"e2b_" + digits: true, NewSecret(): true,
		digits: false, "e2b_" + digits[1:]: false, "e2b_" + digits + "g": false, "e2b_g" + digits: false, "": false,
	} {
		if IsSecret([]byte(text)) != want {
			t.Errorf("IsSecret(%q) is not %v", text, want)
		}
	}
}

func BenchmarkAuthenticate(b *testing.B) {
	r := open(b, b.TempDir())
	_, secret, err := r.CreateKey(b.Context(), "red", "")
	must(b, err)
	b.ReportAllocs()
	for text := []byte(secret); b.Loop(); {
		if _, ok := r.Authenticate(text); !ok {
			b.Fatal("the key is not known")
		}
	}
}
