package e2e

import "testing"

// throughGateway, while it is set, is what newServer gives in place of a server.
var throughGateway *rig

func (r *rig) asServer(t testing.TB, args []string) *server {
	equal(t, args, nil)
	s := &server{t: t, Client: r.api.Client, home: r.api.home, vmm: r.members[0].vmm, cluster: r}
	t.Cleanup(s.deleteEverything)
	return s
}

// restartAll stops every process but etcd, and starts them again.
func (r *rig) restartAll() {
	for _, m := range r.members {
		m.stop()
	}
	for _, p := range append(r.schedulers, r.gateways...) {
		p.stop()
		p.start()
	}
	for _, m := range r.members {
		m.start()
	}
	r.awaitReady()
}

func TestTheSDKSuiteThroughAGateway(t *testing.T) {
	longOnACluster(t)
	throughGateway = newRig(t)
	defer func() { throughGateway = nil }()
	t.Run("features", TestSDKFeatures)
	t.Run("examples", TestExamples)
	t.Run("expiry", TestBareCreateExpires)
	t.Run("reconnect", TestReconnectAcrossAPauseAndAFork)
	t.Run("templates", TestTemplatesThroughTheSDK)
	t.Run("teams", TestTeamsThroughTheSDK)
	t.Run("E2B's command line", TestE2BCLI)
	t.Run("metrics and logs", func(t *testing.T) {
		s := newServer(t)
		observeThroughSDKs(s, s.create(nil))
	})
}
