package e2e

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"testing"
	"time"

	"agentenv/image/imagetest"
)

// BenchmarkConvert reports the most memory that the server's processes, and the
// guest that applies the layer, hold while an image is converted and made
// durable. The smallest image is the floor.
func BenchmarkConvert(b *testing.B) {
	for _, mib := range []int{32, 512, 2048} {
		files := mib * 50_000 / 2048
		b.Run(fmt.Sprintf("%dMiB,%dfiles", mib, files), func(b *testing.B) {
			s, registry := newServer(b), imagetest.StartRegistry(b)
			layer := make(imagetest.Layer, files)
			for i := range layer {
				layer[i] = imagetest.Random(fmt.Sprintf("src/%d/%d", i/50, i), int64(mib<<20/files))
			}
			name := registry.Push(b, "big", imagetest.Image{Layers: []imagetest.Layer{layer}}).Ref
			peaks := map[string]float64{}
			for b.Loop() {
				var image storedImage
				for s.call("POST", "/images", object{"image": name}, &image); image.Status == "converting"; image = s.images(name)[0] {
					s.samplePrivateMemory(peaks)
					time.Sleep(100 * time.Millisecond)
				}
				equal(b, image.Error, "")
				b.StopTimer()
				equal(b, s.fromImage(name).run("find /src -type f | wc -l"), strconv.Itoa(files))
				s.deleteEverything()
				b.StartTimer()
			}
			for who, peak := range peaks {
				b.ReportMetric(peak, who+"-MiB")
			}
		})
	}
}

var anonymousLine = regexp.MustCompile(`RssAnon:\s*(\d+) kB`)

func (s *server) samplePrivateMemory(peaks map[string]float64) {
	for _, p := range descendants(s.t) {
		who := "vmm"
		switch {
		case p.name == "docker-registry" || p.name == "mke2fs":
			continue
		case p.pid == s.cmd.Process.Pid:
			who = "server"
		case p.name == "aenv":
			who = "storage"
		}
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.pid)) // it may have gone
		if match := anonymousLine.FindSubmatch(status); match != nil {
			kib, _ := strconv.ParseFloat(string(match[1]), 64)
			peaks[who] = max(peaks[who], kib/1024)
		}
	}
}
