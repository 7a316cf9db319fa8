package e2e

import (
	"fmt"
	"net/url"
	"os"
	"slices"
	"testing"

	"agentenv/image/imagetest"
	"agentenv/repo"
	"agentenv/repo/faulty"
)

func TestSecondServerRestoresFromAnUnreliableStore(t *testing.T) {
	slowInLab(t)
	f := newOSSFleet(t)
	a := f.first()
	source := a.create(nil)
	source.remember("kept", 8)
	snap := f.publish(source, nil)
	source.kill()

	b := f.another()
	b.store.Reset()
	b.store.SetRule(faulty.Every(4, faulty.Cut, "GET", "/layers/"))
	b.from(snap.name).recall("kept")
	traffic := b.store.Counts()["layers"]
	between(t, "replies that were cut", traffic.Faults, 1, traffic.Requests)
	between(t, "bytes fetched", traffic.Down, 1<<20, f.size(slices.Concat(snap.Disk, snap.Memory, snap.Tools)...)/2)
}

func onEachBackend(t *testing.T, test func(*testing.T, *fleet)) {
	slow(t)
	t.Run("posix_fs", func(t *testing.T) { test(t, newPosixFleet(t, t.TempDir())) })
	t.Run("oss", func(t *testing.T) { test(t, newOSSFleet(t)) })
}

func TestServersShareOnlyTheRepository(t *testing.T) {
	onEachBackend(t, func(t *testing.T, f *fleet) {
		a, b, registry := f.first(), f.another(), imagetest.StartRegistry(t)
		source := a.create(nil)
		source.startSleeper()
		source.remember("first", 4)
		snap := f.publish(source, nil)
		source.kill()
		ended := func(buildStatus) bool { return false }
		const step = "head -c 9 /dev/urandom | base64 >note"
		equal(t, a.awaitBuild(a.startBuild("mine", runSteps(step)), ended).Status, "ready")
		built := a.from("mine")
		note := built.run("cat note")
		built.kill()
		lower := imagetest.Scratch().With(imagetest.Random("data", 1<<20))
		pushed := registry.Push(t, "lower", lower)
		equal(t, a.convert(object{"image": pushed.Ref}).reused(), []bool{false, false})
		upper := registry.Push(t, "upper", lower.With(imagetest.File("version", "two")))

		// The first server is out of reach, and so are the blobs that it converted.
		a.stop()
		must(t, os.Rename(a.home, a.home+".away"))
		for _, layer := range pushed.Layers {
			must(t, os.Remove(registry.BlobPath(layer.Digest)))
		}
		restored := b.from(snap.name)
		restored.recall("first")
		equal(t, restored.run("echo "+running), "1")
		equal(t, b.from("mine").run("cat note"), note)
		layers := f.names(repo.Layers)
		equal(t, b.fromImage(pushed.Ref).run("cat /hello.txt"), "hello")
		equal(t, slices.DeleteFunc(f.names(repo.Layers), func(name string) bool { return slices.Contains(layers, name) }), []string{})
		equal(t, b.convert(object{"image": upper.Ref}).reused(), []bool{true, true, false})

		// And back: the first takes up what the second made of its work, and sees a name move.
		restored.remember("second", 4)
		f.publish(restored, object{"name": "mine"})
		must(t, os.Rename(a.home+".away", a.home))
		a.start()
		a.from("mine").recall("first", "second")
		equal(t, a.fromImage(upper.Ref).run("cat /version"), "two")
	})
}

func TestCollectionSparesAnotherServersSandboxes(t *testing.T) {
	onEachBackend(t, func(t *testing.T, f *fleet) {
		a, b := f.first(), f.another()
		source := a.create(nil)
		source.remember("first", 4)
		snap := f.publish(source, nil)
		source.kill()
		live, paused := b.from(snap.name), b.from(snap.name)
		paused.remember("second", 4)
		paused.pause()
		a.call("DELETE", "/templates/"+url.PathEscape(snap.name), nil, nil)
		refused(t, b.try("POST", "/sandboxes", object{"templateID": snap.name}), 404, "")

		// One server collects without a break while the other commits and compacts.
		stop := repeatedly(t, func() error { return a.try("POST", "/storage/gc", object{}) })
		names := []string{"first"}
		for i := range 3 {
			names = append(names, fmt.Sprint("more", i))
			live.remember(top(names), 1)
			live.pause()
			live.awaitDurable()
			live.resume()
		}
		between(t, "collections meanwhile", stop(), 3, 1<<20)

		// What a stopped server holds is safe too, and its restart has only the repository to go by.
		b.stop()
		between(t, "bytes held for the stopped server", a.collect().Held.Bytes, 2<<20, 1<<30)
		must(t, os.RemoveAll(b.path("cache")))
		b.start()
		equal(t, b.damaged(), nil)
		paused.resume()
		paused.recall("first", "second")
		live.recall(names...)

		live.kill()
		paused.kill()
		eventually(t, func() error {
			if a.collect(); slices.Contains(f.names(repo.Layers), top(snap.Disk)) {
				return fmt.Errorf("layer %s is still there", top(snap.Disk))
			}
			return nil
		})
	})
}
