package client

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"slices"

	"agentenv/cli/internal/session"
)

// storedImage returns the server's name for an image, and pulls it first if it
// must. A create would do that too, but with no progress and none of the user's credentials.
func (c caller) storedImage(name string, diskMB uint) (string, error) {
	query := url.Values{"image": {name}}
	if diskMB != 0 {
		query.Set("diskSizeMB", fmt.Sprint(diskMB))
	}
	type stored struct{ Status string }
	var found []stored
	// If this fails, as it does for an archive's path, pull knows what to do or to say.
	if c.Call(c.ctx, http.MethodGet, "/images?"+query.Encode(), nil, &found) == nil && slices.Contains(found, stored{"ready"}) {
		return name, nil
	}
	flags := []string{"--output=json", "--api-url=" + session.Flag(c.cmd, "api-url"), "--api-key=" + session.Flag(c.cmd, "api-key")}
	if diskMB != 0 {
		flags = append(flags, fmt.Sprint("--disk=", diskMB))
	}
	return c.pull(name, flags)
}

// pull runs aenv pull, whose result it keeps off standard output.
func (c caller) pull(name string, flags []string) (string, error) {
	pull, _, err := c.cmd.Root().Find([]string{"pull"})
	if err != nil {
		return "", err
	}
	var result bytes.Buffer
	pull.SetOut(&result)
	pull.SetContext(c.ctx)
	if err := pull.ParseFlags(flags); err != nil {
		return "", err
	}
	if err := pull.RunE(pull, []string{name}); err != nil {
		return "", err
	}
	var pulled struct{ Image string }
	err = json.Unmarshal(result.Bytes(), &pulled)
	return pulled.Image, err
}
