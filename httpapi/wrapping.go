package httpapi

import (
	"github.com/valyala/fasthttp"

	"agentenv/snapshot"
)

// What a handler that wraps the API, as a cluster's member does, can tell it of a request and learn of the outcome.

type (
	domainKey  struct{}
	startedKey struct{}
	failureKey struct{}
)

// SetDomain has the reply name another domain than the one in Settings.
func SetDomain(c *fasthttp.RequestCtx, domain string) { c.SetUserValue(domainKey{}, domain) }

// StartedFrom describes the snapshot that a request has created a sandbox from, or is nil.
func StartedFrom(c *fasthttp.RequestCtx) *snapshot.Manifest {
	m, _ := c.UserValue(startedKey{}).(*snapshot.Manifest)
	return m
}

// FailureOf is the error that a request has been answered with, if any.
func FailureOf(c *fasthttp.RequestCtx) error {
	err, _ := c.UserValue(failureKey{}).(error)
	return err
}
