package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"agentenv/internal/fsutil"
	"agentenv/repo"
	"agentenv/repo/faulty"
)

// victim is a snapshot with random data in its top layers of disk and of memory.
type victim struct {
	stored
	sums string
}

const (
	// Many reads at once would fill any queue that sandboxes shared.
	readDisk = `for i in $(seq 0 31); do dd if=data iflag=direct bs=512K skip=$i count=1 status=none of=/dev/null & done; wait
		set -o pipefail; dd if=data iflag=direct bs=1M status=none | cksum`
	readMemory = "cksum </dev/shm/data"
	readBoth   = readDisk + " && " + readMemory
)

func (f *fleet) newVictim(n *node) victim {
	b := n.create(nil)
	defer b.kill()
	sums := b.run("head -c 16M /dev/urandom >data && head -c 16M /dev/urandom >/dev/shm/data && sync && " + readBoth)
	return victim{f.publish(b, nil), sums}
}

// read starts a sandbox, reads its data and kills it. Wrong bytes fail the test; any other failure is returned.
func (v victim) read(n *node) error {
	b, err := n.Create(n.t.Context(), object{"templateID": v.name, "timeout": lifetime})
	if err != nil {
		return err
	}
	got, err := n.Envd(b).Run(n.t.Context(), readBoth)
	if err == nil && strings.TrimSpace(got) != v.sums {
		n.t.Errorf("the guest read %q, want %q", got, v.sums)
	}
	return errors.Join(err, n.try("DELETE", b.Path(), nil))
}

// atFirstSight spoils the first read that ends at each place in a layer. A second try of a changed chunk may be spoilt too, but not a third.
func atFirstSight(fault faulty.Fault) faulty.Rule {
	var seen sync.Map
	return func(req *http.Request) faulty.Fault {
		_, end, _ := strings.Cut(req.Header.Get("Range"), "-")
		if _, again := seen.LoadOrStore(req.URL.Path+end, true); again || !faulty.Match(req, "GET", "/layers/") {
			return faulty.None
		}
		return fault
	}
}

func TestPassingFaultsOfTheStoreAreRetried(t *testing.T) {
	slow(t)
	f := newOSSFleet(t)
	n := f.first()
	v := f.newVictim(n)
	for name, fault := range map[string]faulty.Fault{"changed": faulty.Flip, "refused": faulty.Fail, "lost": faulty.Lose} {
		n.restartCold()
		n.store.SetRule(atFirstSight(fault))
		must(t, v.read(n))
		n.store.SetRule(nil)
		between(t, "replies that were "+name, n.store.Total().Faults, 3, 1<<20)
	}
}

func TestDamagedObjectsAreErrors(t *testing.T) {
	slow(t)
	f := newOSSFleet(t)
	n := f.first()
	v, bystander := f.newVictim(n), n.create(nil)
	bystander.remember("kept", 1)
	put := func(kind repo.Kind, name string, data []byte) error {
		_, err := f.repo.Put(t.Context(), kind, name, fsutil.Bytes(data))
		return err
	}
	for _, object := range []struct {
		kind repo.Kind
		name string
	}{{repo.Layers, top(v.Disk)}, {repo.Layers, top(v.Memory)}, {repo.States, v.ID}} {
		entry, err := f.repo.Stat(t.Context(), object.kind, object.name)
		must(t, err)
		whole := make([]byte, entry.Size)
		must(t, f.repo.ReadAt(t.Context(), object.kind, object.name, whole, 0))
		changed := slices.Clone(whole)
		for at := len(whole) / 10; at < len(whole)*9/10; at += 1 << 20 { // in the data, wherever that lies
			changed[at] ^= 1
		}
		for what, harm := range map[string]func() error{
			"changed": func() error { return put(object.kind, object.name, changed) },
			"short":   func() error { return put(object.kind, object.name, whole[:len(whole)/2]) },
			"missing": func() error { return f.repo.Delete(t.Context(), object.kind, object.name) },
		} {
			n.restartCold()
			must(t, harm())
			t.Logf("%s/%s is %s", object.kind, object.name, what)
			v.failsOrWaits(n, object.name, func() <-chan error {
				ended := make(chan error, 1)
				go func() { ended <- v.read(n) }()
				return ended
			}, func() {
				bystander.recall("kept")
				equal(t, n.damaged(), []string{fmt.Sprint(object.kind, "/", object.name)})
				must(t, put(object.kind, object.name, whole))
			})

			// Nothing of the failure is kept.
			must(t, v.read(n))
		}
	}
}

// stall starts a read that the store does not answer.
func (v victim) stall(n *node, b box, layer, command string) <-chan error {
	t := n.t
	n.store.Reset()
	n.store.SetRule(faulty.Always(faulty.Stall, "GET", layer))
	ended := make(chan error, 1)
	go func() {
		got, err := n.Envd(b.Sandbox).Run(t.Context(), command)
		if err == nil && !strings.Contains(v.sums+"\n", got) {
			t.Errorf("the guest read %q, want one of %q", got, v.sums)
		}
		ended <- err
	}()
	eventually(t, func() error {
		if n.store.Total().Faults == 0 {
			return errors.New("nothing has stalled")
		}
		return nil
	})
	return ended
}

// cold keeps a trace from fetching the data before it is asked for.
func (v victim) cold(f *fleet, n *node, timeout string) box {
	t := n.t
	n.stop()
	for _, name := range []string{top(v.Disk), top(v.Memory)} {
		must(t, f.repo.Delete(t.Context(), repo.Traces, name))
	}
	must(t, os.RemoveAll(n.path("cache")))
	n.startWith("--repo-timeout", timeout)
	b := n.from(v.name)
	b.run("dd --version && seq 1 && cksum </dev/null")
	return b
}

func TestStalledReadsHoldUpNoOtherSandbox(t *testing.T) {
	slow(t)
	f := newOSSFleet(t)
	n := f.first()
	v := f.newVictim(n)
	for _, read := range [][2]string{{top(v.Memory), readMemory}, {top(v.Disk), readDisk}} {
		layer, command := read[0], read[1]
		// Another sandbox goes through its whole life, and then the read ends well.
		b := v.cold(f, n, "1h")
		ended := v.stall(n, b, layer, command)
		other := n.create(nil)
		other.remember("kept", 1)
		other.pause()
		other.awaitDurable()
		other.resume()
		other.recall("kept")
		other.kill()
		equal(t, len(ended), 0)
		n.store.SetRule(nil)
		must(t, <-ended)
		b.kill()
		t.Log("another sandbox was not held up by", layer)

		// A kill does not wait for the store.
		b = v.cold(f, n, "1h")
		ended = v.stall(n, b, layer, command)
		b.kill()
		equal(t, <-ended != nil, true)
		eventually(t, func() error {
			if left := takeInventory(t, n.server); len(left.working)+len(vmms(t)) > 0 {
				return fmt.Errorf("the killed sandbox has left %+v", left)
			}
			return nil
		})
		n.store.SetRule(nil)
		t.Log("a kill did not wait for", layer)
	}
}

// failsOrWaits checks that a read of a layer that cannot be had is an error. KVM instead asks for a page
// of memory for as long as it takes, so there the log must name the layer, and the read end well after mend.
func (v victim) failsOrWaits(n *node, layer string, start func() <-chan error, mend func()) {
	t, earlier := n.t, len(n.read("storage.log"))
	ended := start()
	if n.vmm == "firecracker" && layer == top(v.Memory) {
		eventually(t, func() error {
			if len(ended) == 0 && !strings.Contains(n.read("storage.log")[earlier:], layer) {
				return errors.New("no read has failed")
			}
			return nil
		})
		if time.Sleep(15 * time.Second); len(ended) == 0 {
			mend()
			must(t, <-ended)
			t.Log("the guest waited for", layer)
			return
		}
	}
	err := <-ended
	if err == nil {
		t.Fatalf("%s was read", layer)
	}
	t.Logf("reading %s: %.400v", layer, err)
	mend()
}

func TestReadsThatAreNeverAnswered(t *testing.T) {
	slow(t)
	f := newOSSFleet(t)
	n := f.first()
	v := f.newVictim(n)
	for _, read := range [][2]string{{top(v.Memory), readMemory}, {top(v.Disk), "dd if=data iflag=direct bs=4K skip=2000 count=1 of=/dev/null"}} {
		b := v.cold(f, n, "3s")
		v.failsOrWaits(n, read[0], func() <-chan error { return v.stall(n, b, read[0], read[1]) }, func() { n.store.SetRule(nil) })
		b.kill()
	}
}

func TestAnOutageIsNotBlamedOnTheVMM(t *testing.T) {
	slowInLab(t)
	f := newOSSFleet(t)
	n := f.nodes[0]
	// The daemon reads the first, and the storage process the second.
	for _, objects := range []repo.Kind{repo.States, repo.Layers} {
		n.store.SetRule(faulty.Always(faulty.Fail, "GET", "/"+string(objects)+"/"))
		n.spawn(append([]string{"serve", "--listen", "127.0.0.1:0", "--repo-timeout", "3s"}, n.args...)...)
		eventually(t, func() error {
			if len(n.exited) == 0 {
				return fmt.Errorf("with no %s, the server runs on", objects)
			}
			return nil
		})
		want := regexp.MustCompile("start the base template on " + n.vmm + ": .*" + string(objects) + "/.*the repository is unavailable")
		if err, said := n.signal(0), n.read("server.log"); err == nil || !want.MatchString(said) {
			t.Fatalf("with no %s, the server ended with %v", objects, err)
		}
	}
	n.store.SetRule(nil)
	equal(t, f.first().create(nil).run("echo runs"), "runs")
	equal(t, strings.Contains(n.read("server.log"), "building the base template"), false)
}

func TestFullDisks(t *testing.T) {
	slow(t)
	repository, resize := smallDisk(t, 4<<30)
	cache, _ := smallDisk(t, 4<<20)
	f := newPosixFleet(t, repository)
	n := f.first("--cache-dir", cache, "--cache-mb", "1024")
	b, bystander := n.create(nil), n.create(nil)
	b.remember("first", 1)
	b.pause()
	b.awaitDurable()
	b.resume()

	// A capture that does not fit says so, and is used from staging.
	b.run("head -c 16M /dev/urandom >big")
	b.remember("second", 1)
	resize(bytesUnder(repository) + 8<<20)
	b.pause()
	eventually(t, func() error {
		if !strings.Contains(n.read("server.log"), "no space left") {
			return errors.New("no commit has failed")
		}
		return nil
	})
	equal(t, b.info().Durable, false)
	b.resume()
	b.recall("first", "second")
	bystander.remember("kept", 1)
	bystander.recall("kept")
	equal(t, n.create(nil).run("echo new"), "new")

	b.pause()
	resize(4 << 30)
	b.awaitDurable()
	n.restart()
	equal(t, n.damaged(), nil)
	b.resume()
	b.recall("first", "second")
	equal(t, strings.Contains(n.read("storage.log"), "the cache cannot be written"), true)
}
