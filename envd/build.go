package envd

import (
	"cmp"
	"encoding/json"
	"io"
	"net/http"
	"path"
	"strconv"
	"strings"

	"connectrpc.com/connect"

	"agentenv/envd/api"
	"agentenv/envd/identity"
	"agentenv/envd/rootfs"
	"agentenv/envd/wire"
)

func badRequest(format string, args ...any) error {
	return wire.Errorf(connect.CodeInvalidArgument, format, args...)
}

// takingTar wraps a route whose body may still be arriving when it
// fails. Closing on the rest would reset the connection, and lose the answer.
func takingTar(serve http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		controller := http.NewResponseController(w)
		_ = controller.EnableFullDuplex() // HTTP/1 has it
		w.Header().Set("Connection", "close")
		serve(w, r)
		if controller.Flush() == nil {
			_, _ = io.Copy(io.Discard, r.Body) // until the host has read the answer and hangs up
		}
	}
}

// withRoot refuses a request that comes before the root disk.
func (s *Server) withRoot(serve http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if !s.rooted.Load() {
			wire.Refuse(w, http.StatusServiceUnavailable, "the guest has no root disk yet")
			return
		}
		serve(w, r)
	}
}

func (s *Server) diskAt(dir string) rootfs.Disk {
	return rootfs.Disk{Dir: dir, DropCaches: s.machine.DropCaches}
}

// changeDisk has the disk mounted for as long as change takes.
func (s *Server) changeDisk(change func(rootfs.Disk) error) error {
	if s.rooted.Load() {
		return badRequest("the disk is already the guest's root")
	}
	return s.machine.WithDisk(func(dir string) error { return change(s.diskAt(dir)) })
}

func (s *Server) apply(_ http.ResponseWriter, r *http.Request) error {
	return s.changeDisk(func(d rootfs.Disk) error { return d.Apply(r.Body) })
}

func (s *Server) adapt(http.ResponseWriter, *http.Request) error {
	return s.changeDisk(rootfs.Disk.Adapt)
}

// freeze serves api.RouteFreeze.
func (s *Server) freeze(w http.ResponseWriter, r *http.Request) {
	// The last freeze may not have noticed yet that its connection has ended.
	select {
	case s.freezing <- struct{}{}:
		defer func() { <-s.freezing }()
	case <-r.Context().Done():
		return
	}
	thaw, err := s.machine.Freeze()
	if err != nil {
		wire.Refuse(w, http.StatusInternalServerError, err.Error())
		return
	}
	defer func() { s.warn("the disk could not be thawed", thaw()) }()
	host, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		wire.Fail(w, err)
		return
	}
	defer host.Close()
	if _, err := io.WriteString(host, switching); err == nil {
		_, _ = io.Copy(io.Discard, host) // any end will do
	}
}

// caller finds a user that the host has named, or the default one.
func (s *Server) caller(name string) (*identity.Caller, error) {
	caller, err := s.identity.Caller(name)
	if connect.CodeOf(err) == connect.CodeUnauthenticated {
		return nil, badRequest("the image has no user or group %q", cmp.Or(name, s.identity.DefaultUser()))
	}
	return caller, err
}

func ownerOf(c *identity.Caller) rootfs.Owner { return rootfs.Owner{UID: int(c.UID), GID: int(c.GID)} }

func (s *Server) copy(_ http.ResponseWriter, r *http.Request) error {
	var asked api.Copy
	if err := json.Unmarshal([]byte(r.URL.Query().Get("copy")), &asked); err != nil {
		return badRequest("read the copy parameter: %w", err)
	}
	step, err := s.resolveCopy(asked)
	if err != nil {
		return err
	}
	return s.diskAt(s.root).Copy(step, r.Body)
}

func (s *Server) resolveCopy(asked api.Copy) (rootfs.Copy, error) {
	step := rootfs.Copy{Source: asked.Source, Dest: asked.Dest, KeepOwner: asked.KeepOwner && asked.Owner == ""}
	_, last := path.Split(asked.Dest)
	step.IntoDir = last == "" || last == "." || last == ".."
	caller, err := s.caller("")
	if err != nil {
		return step, err
	}
	if !path.IsAbs(step.Dest) {
		start, err := caller.Resolve("")
		if err != nil {
			return step, err
		}
		step.Dest = path.Join(start, step.Dest)
	}
	if asked.Mode != "" {
		mode, err := strconv.ParseUint(asked.Mode, 8, 12)
		if err != nil {
			return step, badRequest("the mode %q is not an octal number up to 7777", asked.Mode)
		}
		step.Mode = new(uint32(mode))
	}
	if asked.Owner != "" {
		step.OwnExisting = true
		owner := asked.Owner
		if strings.Trim(owner, "0123456789") == "" { // as in Docker, a lone number is the group too
			owner += ":" + owner
		}
		if caller, err = s.caller(owner); err != nil {
			return step, err
		}
	}
	if !step.KeepOwner {
		step.Owner = ownerOf(caller)
	}
	return step, nil
}

func absolutePath(r *http.Request) (string, error) {
	name := r.URL.Query().Get("path")
	if !path.IsAbs(name) {
		return "", badRequest("the path %q is not absolute", name)
	}
	return name, nil
}

// export serves api.RouteExport.
func (s *Server) export(w http.ResponseWriter, r *http.Request) {
	body := &tarReply{w: w}
	pattern, err := absolutePath(r)
	if err == nil {
		err = s.diskAt(s.root).Export(pattern, body)
	}
	switch {
	case err == nil:
	case body.begun:
		s.warn("an export failed", err)
		panic(http.ErrAbortHandler) // so that a part cannot pass for the whole
	default:
		failControl(w, err)
	}
}

// tarReply becomes a 200 with its first byte.
type tarReply struct {
	w     http.ResponseWriter
	begun bool
}

func (t *tarReply) Write(p []byte) (int, error) {
	if !t.begun {
		t.begun = true
		t.w.Header().Set("Content-Type", "application/x-tar")
	}
	return t.w.Write(p)
}

func (s *Server) addUser(_ http.ResponseWriter, r *http.Request) error {
	return s.diskAt(s.root).AddUser(r.URL.Query().Get("name"))
}

func (s *Server) makeWorkdir(_ http.ResponseWriter, r *http.Request) error {
	dir, err := absolutePath(r)
	if err != nil {
		return err
	}
	caller, err := s.caller("")
	if err != nil {
		return err
	}
	return s.diskAt(s.root).MakeDir(dir, ownerOf(caller))
}

// makeDefaults adds the default user and directory if the disk lacks them, since
// an image may name either without having it.
func (s *Server) makeDefaults() error {
	caller, err := s.caller("")
	if err != nil {
		if err := s.diskAt(s.root).AddUser(s.identity.DefaultUser()); err != nil {
			return err
		}
		if caller, err = s.caller(""); err != nil {
			return err
		}
	}
	if caller.Workdir == "" {
		return nil
	}
	dir, err := caller.Resolve("")
	if err != nil {
		return err
	}
	return s.diskAt(s.root).MakeDir(dir, ownerOf(caller))
}
