package server

import (
	"errors"
	"path/filepath"

	"agentenv/host/guest"
	"agentenv/image"
	"agentenv/template"
	"agentenv/template/build"
	"agentenv/template/images"
	"agentenv/template/uploads"
)

// interpreterTemplate is what the code interpreter SDKs ask for.
const interpreterTemplate = "code-interpreter-v1"

func (n *node) openBuilds() (err error) {
	if n.uploads, err = uploads.Open(filepath.Join(n.home, "uploads")); err != nil {
		return err
	}
	n.teardown.Do(n.uploads.Close)
	registries := image.Registries{Mirrors: n.mirrors}
	n.images = images.New(images.Config{
		Runtime: n.runtime, Snapshots: n.snapshots, Uploads: n.uploads, Storage: n.storage,
		Registries: registries, Streamer: registries.Streamer(n.repository.timeout), Shape: n.base, EmptyDisk: guest.EmptyDisk,
		MaxUnfinished: maxUnfinished,
	})
	n.teardown.Do(n.images.Close)
	n.builds = build.New(build.Config{
		Catalog: n.templates, Runtime: n.runtime, Snapshots: n.snapshots, Images: n.images, Uploads: n.uploads,
		OnRequest: map[string]func() (build.Recipe, error){interpreterTemplate: n.interpreterRecipe}, MaxUnfinished: maxUnfinished,
	})
	n.teardown.Do(n.builds.Close)
	return nil
}

// interpreterRecipe looks each time, so that setup needs no restart after it.
func (n *node) interpreterRecipe() (build.Recipe, error) {
	assets, err := guest.Inspect(n.guestDir)
	if err == nil && assets.Interpreter == "" {
		err = errors.New(interpreterTemplate + " is built on request: run `aenv setup --code-interpreter` on the server")
	}
	return build.Recipe{
		Shape: n.base, Disk: assets.Interpreter, DiskID: assets.InterpreterID,
		Startup: template.Startup{Start: guest.InterpreterStart, Ready: guest.InterpreterReady},
	}, err
}
