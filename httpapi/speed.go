package httpapi

func (s *server) speedRoutes() []route { return nil }
