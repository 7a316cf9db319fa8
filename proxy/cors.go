package proxy

import "github.com/valyala/fasthttp"

// The TypeScript SDK runs in browsers too. A page of any origin may call the API
// and envd, since their secrets travel in headers and never in cookies: a page
// has only those that it was given.

func isPreflight(h *fasthttp.RequestHeader) bool {
	return h.IsOptions() && len(h.Peek(fasthttp.HeaderAccessControlRequestMethod)) > 0
}

// allowRequest answers a preflight.
func allowRequest(c *fasthttp.RequestCtx) {
	asked, reply := &c.Request.Header, &c.Response.Header
	c.SetStatusCode(fasthttp.StatusNoContent)
	reply.Set(fasthttp.HeaderAccessControlAllowMethods, "GET, HEAD, POST, PUT, PATCH, DELETE")
	reply.SetBytesV(fasthttp.HeaderAccessControlAllowHeaders, asked.Peek(fasthttp.HeaderAccessControlRequestHeaders))
	reply.Set(fasthttp.HeaderAccessControlMaxAge, "7200")
}

// allowReading lets a page see a reply, with headers such as X-Next-Token.
func allowReading(reply *fasthttp.ResponseHeader) {
	reply.Set(fasthttp.HeaderAccessControlAllowOrigin, "*")
	reply.Set(fasthttp.HeaderAccessControlExposeHeaders, "*")
}
