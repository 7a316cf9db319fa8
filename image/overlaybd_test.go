package image

import (
	"testing"

	"agentenv/image/imagetest"
)

func TestOverlaybdIsKnownByItsAnnotations(t *testing.T) {
	r := imagetest.StartRegistry(t)
	lower, upper := imagetest.Overlaybd([]byte("lower")), imagetest.Overlaybd([]byte("upper")).With("blob-fs-type", "ext4")
	trace := imagetest.Blob{Data: []byte("trace")}.With("acceleration-layer", "yes")
	mixed := forPlatform("")
	mixed.Blobs = []imagetest.Blob{upper}
	for source, open := range map[string]func(imagetest.Image) (*Image, error){
		"registry": func(i imagetest.Image) (*Image, error) { return pull(t, r.Push(t, "app:v1", i).Ref, nil) },
		"archive": func(i imagetest.Image) (*Image, error) {
			return OpenArchive(t.Context(), imagetest.DockerArchive(t, imagetest.Named{Name: "app:v1", Image: i}), "app:v1", t.TempDir())
		},
	} {
		img, err := open(imagetest.Disk(lower, upper, trace))
		must(t, err)
		if want := map[string]string{"registry": r.Host + "/app"}[source]; !img.Overlaybd || len(img.Layers) != 2 || img.Repository != want {
			t.Fatalf("%s: %+v", source, img)
		}
		if data, err := readLayer(t, img.Layers[1], 100); string(data) != "upper" || err != nil {
			t.Errorf("%s: the top layer is %q, %v", source, data, err)
		}
		must(t, img.Close())
		if holds(t, app)(open(app)).Overlaybd {
			t.Errorf("%s: tars were taken for overlaybd", source)
		}
		for _, c := range []struct {
			image imagetest.Image
			words string
		}{
			{imagetest.Disk(lower.With("turbo-oci/target-digest", "sha256:0")), "turbo-OCI"},
			{imagetest.Disk(lower, upper.With("version", "0.1.0-fastoci")), "turbo-OCI"},
			{imagetest.Disk(lower.With("blob-fs-type", "erofs")), `"erofs"`},
			{imagetest.Disk(imagetest.Blob{Data: []byte("index"), Annotations: map[string]string{"containerd.io/snapshot/nydus-bootstrap": "true"}}), "Nydus"},
			{mixed, "mixes"},
		} {
			_, err := open(c.image)
			fails(t, err, ErrInvalid, c.words)
		}
	}
}
