package proxy

import (
	"bufio"
	"strings"
	"testing"

	"github.com/valyala/fasthttp"
)

func TestMaskReplacesHost(t *testing.T) {
	const line, claims = "GET / HTTP/1.1\r\n", "X-Forwarded-Host: b\r\nX-Forwarded-Host: c\r\n"
	for _, c := range []struct{ sent, mask, want string }{
		{line + "Host: a\r\n" + claims, "", line + "Host: a\r\n" + claims},
		{line + "host: a\r\n" + claims + "Z: 1\r\n", "m:80", line + "Host: m:80\r\nX-Forwarded-Host: a\r\nZ: 1\r\n"},
		{line + "Host: a\r\n", "m\r\nZ: 1", line + "Host: m  Z: 1\r\nX-Forwarded-Host: a\r\n"},
		{"GET / HTTP/1.0\r\n", "m", "GET / HTTP/1.0\r\nHost: m\r\nConnection: close\r\n"},
	} {
		var h fasthttp.RequestHeader
		must(t, h.Read(bufio.NewReader(strings.NewReader(c.sent+"\r\n"))))
		if got := string(guestHead(nil, &h, c.mask)); got != c.want+"\r\n" {
			t.Errorf("%q masked as %q gives %q", c.sent, c.mask, got)
		}
	}
}
