package server

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/spf13/cobra"

	"agentenv/internal/fsutil"
	"agentenv/internal/ident"
	"agentenv/internal/text"
	"agentenv/internal/trust"
	"agentenv/team"
)

func envCommand(s *settings) *cobra.Command {
	return &cobra.Command{
		Use:   "env",
		Short: "Print the lines that point the E2B SDKs at this server",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			key, err := s.operatorKey()
			if errors.Is(err, fs.ErrPermission) {
				return fmt.Errorf("%w: run this with sudo", err)
			}
			if err != nil {
				return err
			}
			url, err := s.findURL(cmd.Flags().Changed("listen"))
			if err != nil {
				return err
			}
			return printExports(cmd.OutOrStdout(), url, key)
		},
	}
}

func (s *settings) operatorKey() (string, error) {
	if s.cluster.secretFile == "" {
		return loadKey(s.home)
	}
	secret, err := trust.Load(s.cluster.secretFile)
	if err != nil {
		return "", err
	}
	return secret.OperatorKey(), nil
}

// findURL returns the URL of the running server, or else of the one that the settings would start. In a cluster an address that is given may be a gateway's.
func (s *settings) findURL(given bool) (string, error) {
	if running, err := os.ReadFile(addressPath(s.home)); err == nil && (!given || !s.cluster.enabled()) {
		return string(running), nil
	}
	cert, err := s.openCertificate()
	if err != nil {
		return "", err
	}
	url, _ := s.names(s.listen, cert)
	return url, nil
}

// addressPath holds a running server's URL, which flags may have chosen.
func addressPath(home string) string { return filepath.Join(home, "run", "address") }

// localAddress is where this machine reaches a listener.
func localAddress(address string) string {
	name, port, _ := net.SplitHostPort(address) // settings.check or a listener vouches for it
	if name == "" || net.ParseIP(name).IsUnspecified() {
		name = "127.0.0.1"
	}
	return net.JoinHostPort(name, port)
}

// printExports sets every URL that the SDKs have, since each defaults to E2B's own hosts.
func printExports(w io.Writer, url, key string) error {
	_, err := fmt.Fprintf(w, "export E2B_API_URL=%s\nexport E2B_SANDBOX_URL=%[1]s\nexport E2B_VOLUME_API_URL=%[1]s\nexport E2B_API_KEY=%s\n", shellWord(url), key)
	return err
}

var plainWord = regexp.MustCompile(`^[A-Za-z0-9:/._-]+$`)

func shellWord(text string) string {
	if plainWord.MatchString(text) {
		return text
	}
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}

func keyPath(home string) string { return filepath.Join(home, "api-key") }

// replaceKey is for a cluster's key, so that `aenv env` on a node prints one that works.
func replaceKey(home, key string) error {
	return fsutil.Replace(keyPath(home), home, 0o600, fsutil.Bytes([]byte(key+"\n")))
}

// loadKey returns the operator's API key, which whoever asks first makes.
func loadKey(home string) (string, error) {
	path := keyPath(home)
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		if err = makeKey(path); err == nil {
			data, err = os.ReadFile(path)
		}
	}
	if err != nil {
		return "", err
	}
	key := strings.TrimSpace(text.Decode(data))
	if !team.IsSecret([]byte(key)) {
		return "", fmt.Errorf("%s must hold e2b_ and at least 32 lower-case hex digits; delete it to get a new key", path)
	}
	return key, nil
}

// makeKey links the key into place, so that of two at once one wins.
func makeKey(path string) error {
	home, draft := filepath.Dir(path), path+"."+ident.New()
	if err := os.MkdirAll(home, 0o755); err != nil {
		return err
	}
	if err := fsutil.Replace(draft, home, 0o600, fsutil.Bytes([]byte(team.NewSecret()+"\n"))); err != nil {
		return err
	}
	err := os.Link(draft, path)
	if errors.Is(err, fs.ErrExist) {
		err = nil
	}
	return errors.Join(err, os.Remove(draft), fsutil.SyncDir(home))
}
