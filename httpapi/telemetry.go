package httpapi

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/valyala/fasthttp"
	"github.com/valyala/fasthttp/fasthttpadaptor"

	"agentenv/internal/stage"
)

var requestSeconds = promauto.NewHistogramVec(prometheus.HistogramOpts{
	Name: "aenv_request_seconds", Help: "Time taken to answer requests to the API.", Buckets: stage.Buckets,
}, []string{"method", "route", "status"})

var statusClasses = [...]string{2: "2xx", 3: "3xx", 4: "4xx", 5: "5xx"}

func timed(r route, handle fasthttp.RequestHandler) fasthttp.RequestHandler {
	return func(c *fasthttp.RequestCtx) {
		start := time.Now()
		handle(c)
		requestSeconds.WithLabelValues(r.method, r.path, statusClasses[c.Response.StatusCode()/100]).Observe(time.Since(start).Seconds())
	}
}

func scrape() handler {
	gather := fasthttpadaptor.NewFastHTTPHandler(promhttp.Handler())
	return func(c *fasthttp.RequestCtx) error {
		gather(c)
		return nil
	}
}
