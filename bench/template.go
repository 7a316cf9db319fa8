package bench

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"agentenv/image"
	"agentenv/internal/e2b"
	"agentenv/internal/sleep"
	"agentenv/repo"
	"agentenv/storage"
)

const coldTemplate = "packages"

// publishTemplate makes the template on a server that lives in home, and copies it to a store.
func (r *storageRun) publishTemplate(ctx context.Context, home string, store repo.OSS, report *ColdReport) error {
	home, err := filepath.Abs(home)
	if err != nil {
		return err
	}
	dirs := storage.Dirs(home)
	r.sayf("making a template of %s", r.Root)
	if err := r.withServer(ctx, Node{Dirs: dirs}, func(s *Server) error { return r.makeTemplate(ctx, s, report) }); err != nil {
		return err
	}
	from, err := repo.Open(ctx, repo.Config{Dir: dirs.Repo()})
	if err != nil {
		return err
	}
	to, err := repo.Open(ctx, repo.Config{OSS: &store})
	if err != nil {
		return err
	}
	return from.CopyTo(ctx, to, repo.Layers, repo.Traces, repo.States, repo.Manifests, repo.Templates)
}

// makeTemplate does as a user would: it loads an image, and builds on it with no steps.
// So the template's memory holds none of what the first command reads.
func (r *storageRun) makeTemplate(ctx context.Context, s *Server, report *ColdReport) error {
	root, err := os.Stat(r.Root)
	if err != nil {
		return err
	}
	report.TarBytes = root.Size()
	name := fmt.Sprintf("%s-%d-%d", coldTemplate, root.Size(), root.ModTime().Unix())
	if err := loadImage(ctx, s.Client, name, r.Root); err != nil {
		return fmt.Errorf("load %s as an image: %w", r.Root, err)
	}
	if err := r.buildTemplate(ctx, s.Client, name); err != nil {
		return fmt.Errorf("build a template: %w", err)
	}
	layers, err := s.Layers(ctx, coldTemplate)
	for _, l := range layers {
		report.StoredBytes += l.Size
	}
	return err
}

// loadImage does nothing if an earlier run has loaded the image.
func loadImage(ctx context.Context, client *e2b.Client, name, tar string) error {
	var images []struct{ Status, Error string }
	look := func() error { return client.Call(ctx, http.MethodGet, "/images?image="+name, nil, &images) }
	if err := look(); err != nil || len(images) > 0 {
		return err
	}
	hash := fmt.Sprintf("%x", sha256.Sum256([]byte(name))) // the server takes it for a name
	err := inTurn(
		func() error { return uploadImage(ctx, client, hash, name, tar) },
		func() error {
			return client.Call(ctx, http.MethodPost, "/images", map[string]any{"image": name, "upload": hash}, nil)
		},
		look,
	)
	for err == nil && len(images) > 0 && images[0].Status == "converting" {
		err = errors.Join(sleep.OrErr(ctx, 250*time.Millisecond), look())
	}
	if err == nil && len(images) > 0 && images[0].Error != "" {
		err = errors.New(images[0].Error)
	}
	return err
}

func uploadImage(ctx context.Context, client *e2b.Client, hash, name, tar string) error {
	archive, w := io.Pipe()
	defer archive.Close()
	go func() { w.CloseWithError(image.Wrap(w, name, tar)) }()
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
	return nil
}

func (r *storageRun) buildTemplate(ctx context.Context, client *e2b.Client, from string) error {
	var ids struct{ TemplateID, BuildID string }
	order := map[string]any{"name": coldTemplate, "cpuCount": r.Guest.CPUs, "memoryMB": r.Guest.MemoryMB}
	if err := client.Call(ctx, http.MethodPost, "/v3/templates", order, &ids); err != nil {
		return err
	}
	path := fmt.Sprintf("/templates/%s/builds/%s", ids.TemplateID, ids.BuildID)
	err := client.Call(ctx, http.MethodPost, "/v2"+path, map[string]any{"fromImage": from}, nil)
	var build struct {
		Status string
		Reason struct{ Message string }
	}
	for err == nil && build.Status != "ready" {
		if build.Status == "error" {
			return errors.New(build.Reason.Message)
		}
		err = errors.Join(sleep.OrErr(ctx, 250*time.Millisecond), client.Call(ctx, http.MethodGet, path+"/status", nil, &build))
	}
	return err
}
