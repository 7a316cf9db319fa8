package httpapi

func (s *server) nodeRoutes() []route { return nil }
