package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"time"

	"agentenv/image"
	"agentenv/internal/e2b"
)

// coldTemplate names both the image and the template that is built on it.
const coldTemplate = "packages"

// makeTemplate does as a user would: it loads an image, and builds on it with no steps.
// So the template's memory holds none of what the first command reads.
func (r *storageRun) makeTemplate(ctx context.Context, s *Server, report *ColdReport) error {
	root, err := os.Stat(r.Root)
	if err != nil {
		return err
	}
	report.TarBytes = root.Size()
	if err := loadImage(ctx, s.Client, r.Root); err != nil {
		return fmt.Errorf("load %s as an image: %w", r.Root, err)
	}
	if err := r.buildTemplate(ctx, s.Client); err != nil {
		return fmt.Errorf("build a template: %w", err)
	}
	layers, err := s.Layers(ctx, coldTemplate)
	for _, l := range layers {
		report.StoredBytes += l.Size
	}
	return err
}

func loadImage(ctx context.Context, client *e2b.Client, tar string) error {
	hash := strings.Repeat("0", 64) // any will do on a server of our own
	archive, w := io.Pipe()
	defer archive.Close()
	go func() { w.CloseWithError(image.Wrap(w, coldTemplate, tar)) }()
	req, err := http.NewRequestWithContext(ctx, http.MethodPut, client.URL+"/uploads/"+hash, archive)
	if err != nil {
		return err
	}
	req.Header.Set("X-API-Key", client.Key)
	resp, err := client.HTTP.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusNoContent {
		said, _ := io.ReadAll(resp.Body) // the status stands without it
		return fmt.Errorf("%s: %s", resp.Status, said)
	}
	images := make([]struct{ Status, Error string }, 1)
	err = client.Call(ctx, http.MethodPost, "/images", map[string]any{"image": coldTemplate, "upload": hash}, &images[0])
	for err == nil && len(images) > 0 && images[0].Status == "converting" {
		err = errors.Join(sleep(ctx, 250*time.Millisecond), client.Call(ctx, http.MethodGet, "/images", nil, &images))
	}
	if err == nil && len(images) > 0 && images[0].Error != "" {
		err = errors.New(images[0].Error)
	}
	return err
}

func (r *storageRun) buildTemplate(ctx context.Context, client *e2b.Client) error {
	var ids struct{ TemplateID, BuildID string }
	order := map[string]any{"name": coldTemplate, "cpuCount": r.Guest.CPUs, "memoryMB": r.Guest.MemoryMB}
	if err := client.Call(ctx, http.MethodPost, "/v3/templates", order, &ids); err != nil {
		return err
	}
	path := fmt.Sprintf("/templates/%s/builds/%s", ids.TemplateID, ids.BuildID)
	err := client.Call(ctx, http.MethodPost, "/v2"+path, map[string]any{"fromImage": coldTemplate}, nil)
	var build struct {
		Status string
		Reason struct{ Message string }
	}
	for err == nil && build.Status != "ready" {
		if build.Status == "error" {
			return errors.New(build.Reason.Message)
		}
		err = errors.Join(sleep(ctx, 250*time.Millisecond), client.Call(ctx, http.MethodGet, path+"/status", nil, &build))
	}
	return err
}
