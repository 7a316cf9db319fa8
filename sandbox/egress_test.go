package sandbox

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestEgressRefusals(t *testing.T) {
	all := []string{"0.0.0.0/0"}
	for _, c := range []struct {
		Egress
		want string
	}{
		{Egress{Deny: []string{"site.test"}}, "invalid denied CIDR site.test"},
		{Egress{Deny: []string{"192.0.2.0/33"}}, "invalid denied CIDR"},
		{Egress{Deny: []string{""}}, "invalid denied CIDR"},
		{Egress{Deny: []string{"0.0.0.0"}}, "invalid denied CIDR 0.0.0.0"},
		{Egress{Deny: []string{"::/0"}}, "invalid denied CIDR"},
		{Egress{Allow: []string{"0.0.0.0/24"}}, "invalid allowed address 0.0.0.0/24"},
		{Egress{Allow: []string{"site.test"}}, "you must include 'ALL_TRAFFIC' in deny out"},
		{Egress{Allow: []string{"*.site.test"}, Deny: []string{"192.0.2.0/24"}}, "ALL_TRAFFIC"},
		{Egress{Allow: slices.Repeat([]string{"192.0.2.1"}, maxEgressRules+1)}, "the limit for each is 1024"},
	} {
		if err := c.Check(); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%.200s: got %v, want %q", fmt.Sprint(c.Egress), err, c.want)
		}
	}
	for _, entry := range []string{
		"", ".", "https://site.test", "site.test:443", "a..test", "a.*.test", "*site.test", "*.", "é.test", "site.test\n", "192.0.2.256", "192.0.2.0/33",
		strings.Repeat("a.", 127) + "a",
	} {
		if err := (Egress{Allow: []string{entry}, Deny: all}).Check(); err == nil || !strings.Contains(err.Error(), "invalid allowed address") {
			t.Errorf("%q: got %v", entry, err)
		}
	}
}

func TestEgressPolicy(t *testing.T) {
	p, err := Egress{
		NoInternet: true, Rates: Rates{SendMbps: 5}, Deny: []string{"0.0.0.0/0", "2001:db8::1"},
		Allow: []string{"192.0.2.1", "::ffff:192.0.2.2", "198.51.100.7/24", "*", "*.Site.test", "_acme.1.test.", "model"},
	}.policy(nil)
	const want = "{[192.0.2.1/32 192.0.2.2/32 198.51.100.7/24] [0.0.0.0/0 2001:db8::1/128 0.0.0.0/0] [* *.Site.test _acme.1.test. model] [] 5 0}"
	if got := fmt.Sprint(p); err != nil || got != want {
		t.Errorf("got %s, %v; want %s", got, err, want)
	}
}
