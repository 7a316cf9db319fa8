package envd

import (
	"fmt"
	"net/http"
	"time"

	"connectrpc.com/connect"

	"agentenv/envd/api"
	"agentenv/envd/identity"
	"agentenv/envd/wire"
)

// control returns the handler of a control route, or nil if r is not the host's call of one.
func (s *Server) control(r *http.Request) http.HandlerFunc {
	if r.Method != http.MethodPost || hostConnOf(r) == nil || r.Header.Values(api.ControlHeader) == nil {
		return nil
	}
	switch r.URL.Path {
	case api.RouteRoot:
		return acknowledge(s.mountRoot)
	case api.RouteInit:
		return acknowledge(s.init)
	case api.RouteClock:
		return acknowledge(s.clock)
	case api.RouteSync:
		return acknowledge(func(http.ResponseWriter, *http.Request) error { return s.machine.Sync() })
	case api.RouteReclaim:
		return s.reclaim
	case api.RouteSettle:
		return acknowledge(func(_ http.ResponseWriter, r *http.Request) error { return s.machine.Settle(r.Context()) })
	case api.RouteDial:
		return dial
	case api.RouteEvents:
		return func(w http.ResponseWriter, _ *http.Request) { wire.Reply(w, http.StatusOK, s.events.Latest()) }
	case api.RouteApply:
		return takingTar(acknowledge(s.apply))
	case api.RouteAdapt:
		return acknowledge(s.adapt)
	case api.RouteFreeze:
		return s.withRoot(s.freeze)
	case api.RouteCopy:
		return takingTar(s.withRoot(acknowledge(s.copy)))
	case api.RouteExport:
		return s.withRoot(s.export)
	case api.RouteUser:
		return s.withRoot(acknowledge(s.addUser))
	case api.RouteWorkdir:
		return s.withRoot(acknowledge(s.makeWorkdir))
	}
	return nil
}

// acknowledge answers 204 if do succeeds.
func acknowledge(do func(http.ResponseWriter, *http.Request) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if err := do(w, r); err != nil {
			failControl(w, err)
			return
		}
		w.WriteHeader(http.StatusNoContent)
	}
}

// failControl tells apart only a bad request and a full disk: a missing file
// must not read as a missing route.
func failControl(w http.ResponseWriter, err error) {
	switch connect.CodeOf(err) {
	case connect.CodeInvalidArgument, connect.CodeResourceExhausted:
		wire.Fail(w, err)
	default:
		wire.Refuse(w, http.StatusInternalServerError, err.Error())
	}
}

// warn records a failure that no answer reports.
func (s *Server) warn(what string, err error) {
	if err != nil {
		s.events.Add("warn", what, "error", err.Error())
	}
}

func (s *Server) mountRoot(http.ResponseWriter, *http.Request) error {
	if err := s.machine.MountRoot(); err != nil {
		return err
	}
	s.warn("the default user or directory could not be made", s.makeDefaults())
	s.rooted.Store(true)
	return nil
}

func (s *Server) init(w http.ResponseWriter, r *http.Request) error {
	var init api.Init
	if err := wire.Decode(w, r, &init); err != nil {
		return err
	}
	if len(init.Entropy) == 0 {
		return wire.Errorf(connect.CodeInvalidArgument, "entropy is missing")
	}
	if err := identity.CheckEnv(init.EnvVars); err != nil {
		return err
	}
	if err := s.setClock(init.Clock); err != nil {
		return err
	}
	if err := s.machine.Reseed(init.Entropy); err != nil {
		return fmt.Errorf("reseed: %w", err)
	}
	s.identity.Apply(&init)
	if init.SandboxID != "" { // or it is a build, or a warm guest that may yet become any sandbox
		s.events.BelongTo(init.SandboxID)
	}
	s.conns.abortBefore(hostConnOf(r))
	return nil
}

func (s *Server) clock(w http.ResponseWriter, r *http.Request) error {
	var clock api.Clock
	if err := wire.Decode(w, r, &clock); err != nil {
		return err
	}
	return s.setClock(clock)
}

func (s *Server) setClock(clock api.Clock) error {
	if clock.UnixNano <= 0 {
		return wire.Errorf(connect.CodeInvalidArgument, "unixNano is missing")
	}
	return s.machine.SetClock(time.Unix(0, clock.UnixNano))
}

func (s *Server) reclaim(w http.ResponseWriter, r *http.Request) {
	var want api.Reclaim
	var done api.Reclaimed
	err := wire.Decode(w, r, &want)
	if err == nil {
		done, err = s.machine.Reclaim(want)
	}
	if err != nil {
		failControl(w, err)
		return
	}
	wire.Reply(w, http.StatusOK, done)
}
