package machine

// DrainPools ends all that waits in a pool.
func (r *Runtime) DrainPools() {}
