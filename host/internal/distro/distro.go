// Package distro holds every fact that differs between the supported
// distributions: Debian 12 and later, and Ubuntu 24.04 and later.
package distro

import (
	"fmt"
	"os"
	"strings"
)

// MinKernel is the oldest Linux that a host or a guest may run.
const MinKernel = "6.8"

// Distro identifies a release of a distribution.
type Distro struct {
	ID       string // debian, ubuntu, ...
	Version  string // 12, 24.04, ...
	Codename string // bookworm, noble, ...
}

// Archive describes where a distribution publishes its packages.
type Archive struct {
	Origin         string // the Origin field of its Release files
	Keyring        string
	Components     string
	Mirror         string
	SecurityMirror string
	// Kernel is the meta-package of the kernel that guests run.
	Kernel string
}

// Host returns the distribution of this machine, or the zero Distro if it does not say.
func Host() Distro {
	for _, path := range []string{"/etc/os-release", "/usr/lib/os-release"} {
		if text, err := os.ReadFile(path); err == nil {
			return Parse(string(text))
		}
	}
	return Distro{}
}

// Parse reads the text of an os-release file.
func Parse(text string) Distro {
	fields := map[string]string{}
	for line := range strings.Lines(text) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		fields[key] = strings.Trim(value, `"'`)
	}
	return Distro{ID: fields["ID"], Version: fields["VERSION_ID"], Codename: fields["VERSION_CODENAME"]}
}

func (d Distro) String() string {
	if d.ID == "" {
		return "an unknown distribution"
	}
	return strings.TrimSpace(d.ID + " " + d.Version)
}

// Archive returns d's archive, or an error if d is not supported.
func (d Distro) Archive() (Archive, error) {
	switch {
	case d.ID == "debian" && AtLeast(d.Version, "12"):
		a := Archive{
			Origin:         "Debian",
			Keyring:        "/usr/share/keyrings/debian-archive-keyring.gpg",
			Components:     "main",
			Mirror:         "http://deb.debian.org/debian",
			SecurityMirror: "http://deb.debian.org/debian-security",
			Kernel:         "linux-image-cloud-amd64",
		}
		if d.Version == "12" { // its default kernel is 6.1
			a.Kernel = "linux-image-6.12-cloud-amd64"
		}
		return a, nil
	case d.ID == "ubuntu" && AtLeast(d.Version, "24.04"):
		return Archive{
			Origin:         "Ubuntu",
			Keyring:        "/usr/share/keyrings/ubuntu-archive-keyring.gpg",
			Components:     "main universe",
			Mirror:         "http://archive.ubuntu.com/ubuntu",
			SecurityMirror: "http://security.ubuntu.com/ubuntu",
			Kernel:         "linux-image-virtual",
		}, nil
	}
	return Archive{}, fmt.Errorf("setup installs packages only on Debian 12 or later and Ubuntu 24.04 or later, and this is %s", d)
}

// KernelFix says how a host of this distribution gets a kernel that is new enough.
func (d Distro) KernelFix() string {
	_, unsupported := d.Archive()
	switch {
	case unsupported != nil:
		return "move to Ubuntu 24.04 or Debian 13"
	case d.ID == "ubuntu":
		return "run `apt-get install linux-image-generic` and reboot"
	case d.Version == "12":
		return "run `apt-get install linux-image-6.12-amd64` and reboot"
	}
	return "run `apt-get install linux-image-amd64` and reboot"
}

// ExtraModules names the package that holds the less common modules of a
// kernel release, ublk_drv among them. It is empty where kernels come whole.
func (d Distro) ExtraModules(release string) string {
	if d.ID != "ubuntu" {
		return ""
	}
	return "linux-modules-extra-" + release
}

// AtLeast compares the major and minor numbers that two versions start with.
// A number that is absent counts as zero.
func AtLeast(version, least string) bool {
	var have, want [2]int
	_, _ = fmt.Sscanf(version, "%d.%d", &have[0], &have[1])
	_, _ = fmt.Sscanf(least, "%d.%d", &want[0], &want[1])
	return have[0] > want[0] || have[0] == want[0] && have[1] >= want[1]
}
