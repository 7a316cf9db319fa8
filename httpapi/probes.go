package httpapi

import "github.com/valyala/fasthttp"

// probes are answered before any key is asked for, and wait for nothing.
func (n *node) probes() []route {
	return []route{{get, "/health", noContent}, {get, "/ready", n.ready}}
}

// ready leaves a shortage of memory to admission: starts then wait their turn, and a balancer that
// dropped the node would also cut off the kills and pauses that end the shortage.
func (n *node) ready(c *fasthttp.RequestCtx) error {
	switch {
	case n.stopping.Err() != nil:
		return notReady("the server is stopping")
	case !n.Storage.Alive():
		return notReady("the storage process has died, and its successor has not started")
	case n.Unready != nil:
		if why := n.Unready(); why != "" {
			return notReady(why)
		}
	}
	return noContent(c)
}

func notReady(why string) error {
	return fail(fasthttp.StatusServiceUnavailable, "not ready: %s", why)
}
