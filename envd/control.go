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
	case api.RouteDial:
		return dial
	}
	return nil
}

// acknowledge answers 204 if do succeeds. Only a bad request is the host's
// fault: a missing file must not read as a missing route.
func acknowledge(do func(http.ResponseWriter, *http.Request) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		switch err := do(w, r); {
		case err == nil:
			w.WriteHeader(http.StatusNoContent)
		case connect.CodeOf(err) == connect.CodeInvalidArgument:
			wire.Fail(w, err)
		default:
			wire.Refuse(w, http.StatusInternalServerError, err.Error())
		}
	}
}

func (s *Server) mountRoot(http.ResponseWriter, *http.Request) error {
	if err := s.machine.MountRoot(); err != nil {
		return err
	}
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
