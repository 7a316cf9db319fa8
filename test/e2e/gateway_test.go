package e2e

import (
	"net/url"
	"syscall"
	"testing"

	"agentenv/envd/api"
	"agentenv/image/imagetest"
)

// These are the routes for which a gateway does more than find a sandbox's node.
func TestAGatewayFindsWhatOnlyOneNodeHas(t *testing.T) {
	slow(t)
	r := newRig(t)
	other := r.gateways[1].server

	t.Log("a signed URL")
	b := r.on(r.members[1], nil)
	b.run("printf signed >/tmp/file")
	_, file := other.send("GET", "/files?path=/tmp/file&signature="+url.QueryEscape(api.Signature("/tmp/file", "read", "", b.AccessToken, "")), "")
	equal(t, file, "signed")

	t.Log("lineage, usage and storage")
	saved := b.snapshot()
	child := r.on(r.members[2], object{"templateID": saved})
	equal(t, other.tree(), []string{
		"template default/base:default kept", " sandbox " + b.ID + " running", "  snapshot " + saved + " kept", "   sandbox " + child.ID + " running",
	})
	equal(t, other.tree(child.ID), other.tree())
	var usage struct{ Sandboxes []struct{ SandboxID string } }
	other.call("GET", "/node/usage", nil, &usage)
	equal(t, len(usage.Sandboxes), 2)
	other.call("GET", "/node/usage?node="+r.members[2].id, nil, &usage)
	equal(t, usage.Sandboxes[0].SandboxID, child.ID)
	other.operate("df")
	child.kill()

	t.Log("the pause of a lost sandbox")
	b.pause()
	b.awaitDurable()
	b.resume()
	r.awaitGuests(1)
	must(t, syscall.Kill(vmms(t)[0].pid, syscall.SIGKILL))
	b.awaitStatus(410)
	loss := r.api.try("POST", b.Path()+"/connect", nil)
	for _, s := range []*server{r.api, other} {
		equal(t, s.createFromOffer(loss).run("cat /tmp/file"), "signed")
	}
	r.api.deleteEverything()

	t.Log("an archive, and a build with files")
	archive := imagetest.DockerArchive(t, imagetest.Named{Name: "saved:1", Image: imagetest.Scratch().With(imagetest.File("version", "saved"))})
	equal(t, other.convert(object{"image": "saved:1", "upload": r.api.upload(archive)}).Status, "ready")
	a := author{cliUser{t, t.TempDir()}, other, imagetest.StartRegistry(t)}
	a.run("auth", r.api.URL, "--api-key", r.key)
	a.write("note", " and copied")
	a.write("Dockerfile", "FROM saved:1\nCOPY note /note\n")
	a.build("built")
	equal(t, a.inside("built", "cat /version /note"), "saved and copied")
	equal(t, len(other.images("")), 1)
}
