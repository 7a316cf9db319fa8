package envd

import (
	"math"
	"net/http"

	"connectrpc.com/connect"

	"agentenv/envd/files"
	"agentenv/envd/process"
	"agentenv/envd/proto/filesystempb"
	"agentenv/envd/wire"
)

// maxMessage bounds one RPC message, and so one piece of stdin.
const maxMessage = 64 << 20

// addRoutes adds all that needs the root disk.
func (s *Server) addRoutes(cfg Config) {
	// Replies are never compressed: that costs a guest more than it saves.
	rpc := connect.WithHandlerOptions(connect.WithReadMaxBytes(maxMessage), connect.WithCompressMinBytes(math.MaxInt))
	fs := files.New(s.identity)
	s.addRPC(process.New(s.identity, &s.events, cfg.ToolsPath, cfg.Enclosure).Handler(rpc))
	s.addRPC(filesystempb.NewFilesystemHandler(fs, rpc))
	s.addPlain("POST /files/compose", fs.Compose)
	s.addPlain("GET /metrics", new(meter).ServeHTTP)
	s.addPlain("GET /envs", func(w http.ResponseWriter, _ *http.Request) { wire.Reply(w, http.StatusOK, s.identity.Env()) })
	// These two check for themselves, as they take a signature too.
	s.routes.HandleFunc("GET /files", fs.Download)
	s.routes.HandleFunc("POST /files", fs.Upload)
	s.routes.HandleFunc("/", notFound)
}

func (s *Server) addPlain(pattern string, serve http.HandlerFunc) {
	s.routes.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		if err := s.identity.CheckToken(r); err != nil {
			wire.Fail(w, err)
			return
		}
		serve(w, r)
	})
}

func (s *Server) addRPC(prefix string, service http.Handler) {
	s.routes.HandleFunc(prefix, func(w http.ResponseWriter, r *http.Request) {
		if s.identity.CheckToken(r) != nil {
			// Connect clients want the code as a string.
			wire.Reply(w, http.StatusUnauthorized, map[string]string{
				"code": connect.CodeUnauthenticated.String(), "message": "missing or invalid access token",
			})
			return
		}
		service.ServeHTTP(w, r)
	})
}
