package distro

import "testing"

func TestGuestKernelOfEachRelease(t *testing.T) {
	for osRelease, want := range map[string]string{
		"ID=debian\nVERSION_ID=\"12\"\nVERSION_CODENAME=bookworm\n":                 "linux-image-6.12-cloud-amd64",
		"ID=debian\nVERSION_ID=\"13\"\nVERSION_CODENAME=trixie\n":                   "linux-image-cloud-amd64",
		"VERSION_ID=\"24.04\"\nVERSION_CODENAME=noble\nID=ubuntu\nID_LIKE=debian\n": "linux-image-virtual",
		"ID=debian\nVERSION_ID=\"11\"\n":                                            "",
		"ID=ubuntu\nVERSION_ID=\"22.04\"\n":                                         "",
		"ID=fedora\nVERSION_ID=42\n":                                                "",
		"":                                                                          "",
	} {
		archive, err := Parse(osRelease).Archive()
		if archive.Kernel != want || (err != nil) != (want == "") {
			t.Errorf("%q: kernel %q, error %v; want %q", osRelease, archive.Kernel, err, want)
		}
	}
}

func TestAtLeast(t *testing.T) {
	for release, want := range map[string]bool{
		"6.8.0-31-generic": true, "6.12.38+deb13-amd64": true, "7.0": true, "6.10-rc1": true,
		"6.1.0-37-amd64": false, "6.7.12": false, "5.15.0": false, "6": false, "": false,
	} {
		if got := AtLeast(release, MinKernel); got != want {
			t.Errorf("AtLeast(%q) = %v", release, got)
		}
	}
}
