package envd

func (s *Server) addRoutes() {
	s.routes.HandleFunc("/", notFound)
}
