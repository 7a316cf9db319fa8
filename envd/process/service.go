package process

import (
	"context"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"time"

	"connectrpc.com/connect"

	"agentenv/envd/api"
	"agentenv/envd/events"
	"agentenv/envd/identity"
	"agentenv/envd/proto/processpb"
	"agentenv/envd/wire"
)

// Service implements process.Process.
type Service struct {
	identity  *identity.Store
	events    *events.Log
	toolsPath []string
	enclosure *Enclosure
	reaper    *reaper
	table     table
	backlogs  backlogs
}

// New returns the service, and starts reaping this program's children.
// toolsPath lists the directories that stand in when an image has no shell.
func New(id *identity.Store, log *events.Log, toolsPath []string, enclosure *Enclosure) *Service {
	s := &Service{identity: id, events: log, toolsPath: toolsPath, enclosure: enclosure, reaper: theReaper()}
	log.OnFirstOwner = s.table.forget // what ran before any sandbox was a build's
	return s
}

type controllerKey struct{}

// Handler returns the path prefix of the service and its handler.
func (s *Service) Handler(opts ...connect.HandlerOption) (string, http.Handler) {
	prefix, rpc := processpb.NewProcessHandler(s, opts...)
	return prefix, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == processpb.ProcessStreamInputProcedure {
			// StreamInput sets read deadlines, which must not reach another request.
			w.Header().Set("Connection", "close")
			r = r.WithContext(context.WithValue(r.Context(), controllerKey{}, http.NewResponseController(w)))
		}
		rpc.ServeHTTP(w, r)
	})
}

// Start runs a process and streams its events. The request's timeout is the
// lifetime of the process and its session, whether or not the client stays.
func (s *Service) Start(ctx context.Context, req *connect.Request[processpb.StartRequest], stream *connect.ServerStream[processpb.StartResponse]) error {
	caller, err := s.identity.RPCCaller(req.Header())
	if err != nil {
		return err
	}
	s.backlogs.settle()
	command := commandLine(req.Msg.GetProcess())
	killsBefore := s.enclosure.kills()
	p, err := s.spawn(req.Msg, caller)
	if err != nil {
		s.events.Add("error", "process did not start", "command", command, "user", caller.Name, "error", err.Error())
		return err
	}
	p.kills = func() int { return s.enclosure.kills() - killsBefore }
	p.endsAlone = p.stdio.terminal != nil || req.Header().Values(api.EndWithProcessHeader) != nil
	pid := strconv.Itoa(p.child.pid)
	s.events.Add("info", "process started", "command", command, "pid", pid, "user", caller.Name)
	r := p.backlog.attach(p.info.Pid)
	s.table.add(p)
	deadline, _ := ctx.Deadline()
	go p.run(deadline, func(end *processpb.ProcessEvent) {
		s.table.retire(p)
		s.recordEnd(command, pid, end.GetEnd())
	})
	return r.stream(ctx, wire.KeepaliveInterval(req.Header()), func(e *processpb.ProcessEvent) error {
		return stream.Send(&processpb.StartResponse{Event: e})
	})
}

// commandLine leaves out the environment, which is where secrets are.
func commandLine(config *processpb.ProcessConfig) string {
	return strings.Join(append([]string{config.GetCmd()}, config.GetArgs()...), " ")
}

func (s *Service) recordEnd(command, pid string, end *processpb.ProcessEvent_EndEvent) {
	level := "info"
	if !end.Exited {
		level = "warn"
	}
	fields := []string{"command", command, "pid", pid, "exit", strconv.Itoa(int(end.ExitCode)), "status", end.Status}
	if _, cause, ok := strings.Cut(end.GetError(), causeMark); ok {
		level, fields = "warn", append(fields, "cause", cause)
	}
	s.events.Add(level, "process ended", fields...)
}

// Connect streams a process's events, from the first output that has reached no reader.
func (s *Service) Connect(ctx context.Context, req *connect.Request[processpb.ConnectRequest], stream *connect.ServerStream[processpb.ConnectResponse]) error {
	r, err := s.table.attach(req.Msg.Process)
	if err != nil {
		return err
	}
	if r.missed > 0 {
		s.events.Add("warn", "output was dropped while nobody read it", "pid", strconv.Itoa(int(r.pid)), "bytes", strconv.FormatInt(r.missed, 10))
	}
	return r.stream(ctx, wire.KeepaliveInterval(req.Header()), func(e *processpb.ProcessEvent) error {
		return stream.Send(&processpb.ConnectResponse{Event: e})
	})
}

// List returns the live processes that Start made.
func (s *Service) List(context.Context, *connect.Request[processpb.ListRequest]) (*connect.Response[processpb.ListResponse], error) {
	return connect.NewResponse(&processpb.ListResponse{Processes: s.table.alive()}), nil
}

// Update resizes a terminal.
func (s *Service) Update(_ context.Context, req *connect.Request[processpb.UpdateRequest]) (*connect.Response[processpb.UpdateResponse], error) {
	p, err := s.table.find(req.Msg.Process)
	if size := req.Msg.Pty.GetSize(); err == nil && size != nil {
		err = p.stdio.resize(size)
	}
	return empty[processpb.UpdateResponse](err)
}

// killWait bounds how long SendSignal waits for SIGKILL to take effect, which
// it cannot while the process is in uninterruptible sleep.
const killWait = time.Second

// SendSignal signals one process, not its group. A killed one is gone on return.
func (s *Service) SendSignal(_ context.Context, req *connect.Request[processpb.SendSignalRequest]) (*connect.Response[processpb.SendSignalResponse], error) {
	p, err := s.table.find(req.Msg.Process)
	if err != nil {
		return nil, err
	}
	switch req.Msg.Signal {
	case processpb.Signal_SIGNAL_SIGTERM:
		err = p.signal(syscall.SIGTERM)
	case processpb.Signal_SIGNAL_SIGKILL:
		err = p.signal(syscall.SIGKILL)
		select {
		case <-p.child.exited:
		case <-time.After(killWait):
		}
	default:
		err = wire.Errorf(connect.CodeUnimplemented, "signal %v is not supported", req.Msg.Signal)
	}
	return empty[processpb.SendSignalResponse](err)
}

// SendInput writes to a process's stdin or terminal.
func (s *Service) SendInput(ctx context.Context, req *connect.Request[processpb.SendInputRequest]) (*connect.Response[processpb.SendInputResponse], error) {
	p, err := s.table.find(req.Msg.Process)
	if err == nil {
		err = p.stdio.write(ctx, req.Msg.Input)
	}
	return empty[processpb.SendInputResponse](err)
}

// lingerTime is how long a failed StreamInput reads on. A request that is about
// to end then gets its answer rather than a reset.
const lingerTime = 250 * time.Millisecond

// StreamInput writes each piece of input as it arrives. Its end does not close stdin.
func (s *Service) StreamInput(ctx context.Context, stream *connect.ClientStream[processpb.StreamInputRequest]) (*connect.Response[processpb.StreamInputResponse], error) {
	// net/http would wait for the client's next bytes, both at the timeout and
	// before it sends an error. A deadline fails to set only on a closed connection.
	controller := ctx.Value(controllerKey{}).(*http.ResponseController)
	if deadline, ok := ctx.Deadline(); ok {
		_ = controller.SetReadDeadline(deadline)
	}
	err := s.applyInputs(ctx, stream)
	if err != nil {
		_ = controller.SetReadDeadline(time.Now().Add(lingerTime))
		if over := expired(ctx); over != nil {
			err = over
		}
	}
	return empty[processpb.StreamInputResponse](err)
}

func (s *Service) applyInputs(ctx context.Context, stream *connect.ClientStream[processpb.StreamInputRequest]) error {
	var p *process
	for stream.Receive() {
		var err error
		switch event := stream.Msg().Event.(type) {
		case *processpb.StreamInputRequest_Start:
			p, err = s.table.find(event.Start.Process)
		case *processpb.StreamInputRequest_Data:
			if p == nil {
				return wire.Errorf(connect.CodeInvalidArgument, "data came before the start event")
			}
			err = p.stdio.write(ctx, event.Data.Input)
		}
		if err != nil {
			return err
		}
	}
	return stream.Err()
}

// CloseStdin ends a process's input. It may be repeated.
func (s *Service) CloseStdin(_ context.Context, req *connect.Request[processpb.CloseStdinRequest]) (*connect.Response[processpb.CloseStdinResponse], error) {
	p, err := s.table.find(req.Msg.Process)
	if err != nil {
		return nil, err
	}
	if p.stdio.terminal != nil {
		return nil, wire.Errorf(connect.CodeInternal, "a terminal has no stdin to close: send it Ctrl-D (0x04)")
	}
	p.stdio.closeStdin()
	return empty[processpb.CloseStdinResponse](nil)
}

// empty is the reply of a method that returns nothing but err.
func empty[T any](err error) (*connect.Response[T], error) {
	if err != nil {
		return nil, wire.Classify(err)
	}
	return connect.NewResponse(new(T)), nil
}
