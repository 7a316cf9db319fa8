package client

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"agentenv/cli/internal/session"
	"agentenv/internal/text"
)

// AuthCommand returns the command that says which server the others call.
func AuthCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "auth [URL]",
		Short: "Check a server's URL and key, and store them for the other commands",
		Long: "Check a server's URL and key, and store them for the other commands.\n\n" +
			"The key comes from --api-key, or else from a prompt or standard input.",
		Example:           "  aenv auth https://aenv.example\n  sudo cat /var/lib/aenv/api-key | aenv auth http://127.0.0.1:8000",
		Args:              takes(0, 1),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			server, err := askServer(cmd, strings.Join(args, ""))
			if err != nil {
				return err
			}
			if err := checkServer(cmd.Context(), server); err != nil {
				return fmt.Errorf("nothing was stored: %w", err)
			}
			path, err := session.Store(server)
			if err != nil {
				return err
			}
			cmd.PrintErrf("Stored %s and its key in %s\n", server.URL, path)
			if os.Getenv("E2B_API_URL") != "" || os.Getenv("E2B_API_KEY") != "" {
				cmd.PrintErrln("This shell sets E2B_API_URL or E2B_API_KEY, and they come first.")
			}
			return nil
		},
	}
}

func askServer(cmd *cobra.Command, address string) (s session.Server, err error) {
	s = session.Server{
		URL: cmp.Or(address, session.Flag(cmd, "api-url")), URLFrom: "what you gave",
		Key: session.Flag(cmd, "api-key"), KeyFrom: "--api-key",
	}
	keyboard := terminalOf(cmd.InOrStdin())
	if s.URL == "" && keyboard == nil {
		return s, fmt.Errorf("the server's URL is missing; usage: %s", cmd.UseLine())
	}
	if s.URL == "" {
		cmd.PrintErr("Server URL: ")
		if s.URL, err = await(cmd.Context(), func() ([]byte, error) { return bufio.NewReader(keyboard).ReadBytes('\n') }); err != nil {
			return s, err
		}
	}
	if s.URL, err = session.ParseURL(s.URL); err != nil {
		return s, err
	}
	if s.Key == "" && keyboard != nil {
		s.KeyFrom = "the prompt"
		s.Key, err = askSecret(cmd, keyboard, "API key: ")
	} else if s.Key == "" {
		s.KeyFrom = "standard input"
		s.Key, err = await(cmd.Context(), func() ([]byte, error) { return io.ReadAll(io.LimitReader(cmd.InOrStdin(), 4096)) })
	}
	return s, cmp.Or(err, session.CheckKey(s.Key))
}

func askSecret(cmd *cobra.Command, keyboard *os.File, prompt string) (string, error) {
	restore, err := makeRaw(keyboard)
	if err != nil {
		return "", err
	}
	defer restore()
	editor := term.NewTerminal(struct {
		io.Reader
		io.Writer
	}{keyboard, cmd.ErrOrStderr()}, "")
	return await(cmd.Context(), func() ([]byte, error) {
		line, err := editor.ReadPassword(prompt)
		return []byte(line), err
	})
}

// await abandons a read, which nothing can interrupt, when ctx ends.
func await(ctx context.Context, read func() ([]byte, error)) (string, error) {
	var data []byte
	done := make(chan error, 1)
	go func() {
		var err error
		data, err = read()
		done <- err
	}()
	select {
	case err := <-done:
		if errors.Is(err, io.EOF) { // Ctrl-D, or Ctrl-C in raw mode
			err = errors.New("nothing was entered")
		}
		return strings.TrimSpace(text.Decode(data)), err
	case <-ctx.Done():
		return "", ctx.Err()
	}
}

func checkServer(ctx context.Context, server session.Server) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	err := plain(server.Client().Call(ctx, http.MethodGet, "/v2/sandboxes?limit=1", nil, new([]struct{})))
	if err == nil || errors.As(err, new(session.Misdirected)) {
		return err
	}
	return fmt.Errorf("%s does not answer as an aenv server does: %w", server.URL, err)
}
