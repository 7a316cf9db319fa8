package e2e

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"agentenv/image/imagetest"
	"agentenv/internal/testenv"
	"agentenv/repo"
	"agentenv/repo/faulty"
)

// sumsOf gives what sha256sum would of each file in an image, but for /etc, which a start changes.
func sumsOf(t *testing.T, image imagetest.Image) (lines []string, size int64) {
	for _, layer := range image.Layers {
		files := tar.NewReader(bytes.NewReader(layer.Tar(t)))
		for {
			header, err := files.Next()
			if errors.Is(err, io.EOF) {
				break
			}
			must(t, err)
			if header.Typeflag == tar.TypeReg && !strings.HasPrefix(header.Name, "etc/") {
				sum := sha256.New()
				_, err := io.Copy(sum, files)
				must(t, err)
				lines, size = append(lines, fmt.Sprintf("%x  /%s\n", sum.Sum(nil), header.Name)), size+header.Size
			}
		}
	}
	return lines, size
}

func TestSmallCacheAndCutReplies(t *testing.T) {
	slow(t)
	const sandboxes = 8
	files := []imagetest.Entry{imagetest.Dir("data")}
	for i := range map[bool]int64{false: 200, true: 40}[testenv.InLab()] {
		files = append(files, imagetest.Random(fmt.Sprint("data/", i), i*i*7919%(1<<20)+1))
	}
	image := imagetest.Debian(t).With(files...)
	sums, size := sumsOf(t, image)
	f := newOSSFleet(t)
	n, name := f.first(), imagetest.StartRegistry(t).Push(t, "data", image).Ref
	equal(t, n.convert(object{"image": name}).Error, "")
	limit := size / 10 >> 20 << 20
	n.restartCold("--cache-mb", fmt.Sprint(limit>>20))

	n.store.SetRule(faulty.Every(5, faulty.Cut, "GET", "/layers/"))
	var peak int64
	stop := repeatedly(t, func() error { peak = max(peak, bytesUnder(n.path("cache"))); return nil })
	var hashing errgroup.Group
	for i := range sandboxes {
		hashing.Go(func() error {
			b, err := n.Create(t.Context(), object{"templateID": "base", "timeout": lifetime, "metadata": object{"aenv.image": name}})
			if err != nil {
				return err
			}
			// Each begins somewhere else, so that they compete for the cache.
			at := i * len(sums) / sandboxes
			want, command := slices.Concat(sums[at:], sums[:at]), "sha256sum"
			for _, line := range want {
				command += " " + strings.Fields(line)[1]
			}
			got, err := n.Envd(b).Run(t.Context(), command)
			if err == nil && got != strings.Join(want, "") {
				err = fmt.Errorf("sandbox %d read other bytes:\n%s", i, got)
			}
			return err
		})
	}
	must(t, hashing.Wait())
	stop()
	traffic := n.store.Counts()["layers"]
	t.Logf("%d files of %d bytes in all, a cache of %d, and %d requests", len(sums), size, limit, traffic.Requests)
	between(t, "replies that were cut", traffic.Faults, 100, traffic.Requests)
	between(t, "the cache's peak", peak, limit/2, limit)
	between(t, "bytes fetched", traffic.Down, size, 100*size)
}

// awaitQuiet returns the traffic in layers since the last call, once nothing more is being fetched ahead.
func (n *node) awaitQuiet() faulty.Count {
	last, same := n.store.Total(), 0
	eventually(n.t, func() error {
		if now := n.store.Total(); now != last {
			last, same = now, 0
		}
		if same++; same < 20 {
			return errors.New("the store is still busy")
		}
		return nil
	})
	defer n.store.Reset()
	return n.store.Counts()["layers"]
}

func TestColdStartsFetchLittle(t *testing.T) {
	slow(t)
	f := newOSSFleet(t)
	n := f.first()
	// What it reads is on the disk alone, since the template's guest has never run it.
	steps := runSteps("head -c 8M /dev/urandom >wanted && cksum wanted >sum")
	equal(t, n.awaitBuild(n.startBuild("mine", steps), func(buildStatus) bool { return false }).Status, "ready")
	n.stop() // which waits until it is durable
	template := f.newestManifest()
	stored := f.size(slices.Concat(template.Disk, template.Memory, template.Tools)...)
	n.start()
	const command = "python3 -c 'import json' && cksum wanted | diff - sum"

	n.restartCold()
	b := n.from("mine")
	b.run(command)
	b.kill()
	first := n.awaitQuiet()
	between(t, "bytes of the first start", first.Down, 8<<20, stored/4)
	eventually(t, func() error {
		if !slices.Contains(f.names(repo.Traces), top(template.Disk)) {
			return errors.New("the start has left no trace")
		}
		return nil
	})

	// The next has the file before it is asked for.
	n.restartCold()
	b = n.from("mine")
	ahead := n.awaitQuiet()
	between(t, "bytes fetched ahead", ahead.Down, 8<<20, stored/4)
	between(t, "requests for them", ahead.Requests, 1, first.Requests)
	b.run(command)
	between(t, "bytes that the command still fetched", n.awaitQuiet().Down, 0, 2<<20)
	b.kill()

	// The cache outlasts a restart, and a crash of everything.
	for _, end := range []func(){n.stop, n.halt} {
		end()
		n.start()
		n.awaitQuiet()
		b = n.from("mine")
		b.run(command)
		b.kill()
		between(t, "bytes fetched with the cache kept", n.awaitQuiet().Down, 0, 2<<20)
	}
}

func TestCacheMayGoAtAnyTime(t *testing.T) {
	slow(t)
	f := newOSSFleet(t)
	n := f.first()
	b := n.create(nil)
	b.remember("kept", 8)
	b.pause()
	b.awaitDurable()
	b.resume()
	cache := n.path("cache")
	for what, harm := range map[string]func() error{
		"deleted": func() error { _ = os.RemoveAll(cache); return nil }, // it fails if the server is making it anew
		"cut":     func() error { _ = os.Truncate(cache+"/chunks", 1<<20); return nil },
	} {
		n.store.Reset()
		stop := repeatedly(t, harm)
		b.recall("kept")
		b.pause()
		b.awaitDurable()
		b.resume()
		b.recall("kept")
		stop()
		between(t, "bytes fetched while the cache was being "+what, n.store.Counts()["layers"].Down, 1<<20, 1<<40)
	}

	// It comes back unasked.
	eventually(t, func() error {
		b.run("dd if=kept iflag=direct bs=1M status=none of=/dev/null")
		if n.awaitQuiet().Down > 0 {
			return errors.New("the file is still being fetched")
		}
		return nil
	})

	// Nor is it believed, if it was overwritten while the server was stopped.
	n.stop()
	chunks, err := os.OpenFile(cache+"/chunks", os.O_WRONLY, 0)
	must(t, err)
	_, err = chunks.Write(bytes.Repeat([]byte("noise"), int(bytesUnder(cache)/5)))
	must(t, errors.Join(err, chunks.Close()))
	n.start()
	b.recall("kept")
}
