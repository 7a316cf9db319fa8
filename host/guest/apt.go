package guest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"agentenv/host/internal/distro"
	"agentenv/host/internal/run"
)

// apt is a private apt with fresh lists of the distribution's own packages. It
// reaches them as the host does, and shares no state with the host's apt.
type apt struct {
	distro  distro.Distro
	archive distro.Archive
	// sources and options are files. They may hold the host's credentials.
	sources, options string
	cmd              run.Cmd
}

func newApt(ctx context.Context, d distro.Distro, root string, progress io.Writer) (*apt, error) {
	archive, err := d.Archive()
	if err != nil {
		return nil, err
	}
	sources, err := hostSources(ctx, d, archive, progress)
	if err != nil {
		return nil, err
	}
	dump, err := run.Cmd{}.Output(ctx, "apt-config", "dump")
	if err != nil {
		return nil, err
	}
	cmd, err := aptIn(root)
	if err != nil {
		return nil, err
	}
	a := &apt{
		distro:  d,
		archive: archive,
		sources: filepath.Join(root, "etc/apt/sources.list"),
		options: filepath.Join(root, "etc/apt/apt.conf"),
		cmd:     cmd,
	}
	err = errors.Join(
		os.WriteFile(a.sources, []byte(sources), 0o600),
		os.WriteFile(a.options, []byte(transportOptions(string(dump))), 0o600))
	if err != nil {
		return nil, err
	}
	fmt.Fprintf(progress, "Reading the package lists of %s\n", d)
	return a, a.cmd.Run(ctx, "apt-get", "-q", "--error-on=any", "update")
}

// aptIn returns how to run an apt that keeps its settings and state under root.
func aptIn(root string) (run.Cmd, error) {
	for _, dir := range []string{
		"etc/apt/apt.conf.d", "etc/apt/preferences.d", "var/lib/apt/lists/partial", "var/cache/apt/archives/partial",
	} {
		if err := os.MkdirAll(filepath.Join(root, dir), 0o700); err != nil {
			return run.Cmd{}, err
		}
	}
	config := filepath.Join(root, "root.conf")
	text := "Dir \"" + root + "\";\nDir::State::status \"/dev/null\";\n"
	return run.Cmd{Env: []string{"APT_CONFIG=" + config}}, os.WriteFile(config, []byte(text), 0o600)
}

// hostSources returns the host's mirrors of its distribution as a sources.list.
func hostSources(ctx context.Context, d distro.Distro, archive distro.Archive, progress io.Writer) (string, error) {
	var updateErr error
	for updated := false; ; updated = true {
		targets, err := run.Cmd{}.Output(ctx, "apt-get", "indextargets",
			"--format", "$(RELEASE) $(REPO_URI) $(ORIGIN)", "Identifier: Packages", "Architecture: amd64")
		if err != nil {
			return "", err
		}
		if sources := ownSources(string(targets), d, archive); sources != "" {
			return sources, nil
		}
		if updateErr != nil {
			return "", updateErr
		}
		if updated {
			return "", fmt.Errorf("apt reaches no mirror of %s %s: check the network and the sources in /etc/apt", archive.Origin, d.Codename)
		}
		// apt knows a source's origin only once it has its lists. A third party's
		// source that fails to update does not matter.
		updateErr = run.AptUpdate(ctx, progress)
	}
}

// ownSources picks one mirror each for the release, its updates and its security
// fixes from lines of "suite URI origin". It is empty if the release has none.
func ownSources(targets string, d distro.Distro, archive distro.Archive) string {
	mirrors := map[string]string{}
	for line := range strings.Lines(targets) {
		f := strings.Fields(line)
		if len(f) != 3 || f[2] != archive.Origin || strings.HasPrefix(f[1], "cdrom:") {
			continue
		}
		suite := debianAlias.ReplaceAllString(f[0], d.Codename+"$2")
		if mirrors[suite] == "" {
			mirrors[suite] = strings.TrimSuffix(f[1], "/")
		}
	}
	if mirrors[d.Codename] == "" {
		return ""
	}
	return sourcesList(d, archive, mirrors)
}

var debianAlias = regexp.MustCompile(`^(old)*stable(-updates|-security|)$`)

// publicSources is the sources.list of a guest, which may not reach the host's mirrors.
func publicSources(d distro.Distro, archive distro.Archive) string {
	return sourcesList(d, archive, map[string]string{
		d.Codename:               archive.Mirror,
		d.Codename + "-updates":  archive.Mirror,
		d.Codename + "-security": archive.SecurityMirror,
	})
}

func sourcesList(d distro.Distro, archive distro.Archive, mirrors map[string]string) string {
	var list strings.Builder
	for _, suite := range []string{d.Codename, d.Codename + "-updates", d.Codename + "-security"} {
		if uri := mirrors[suite]; uri != "" {
			fmt.Fprintf(&list, "deb [signed-by=%s] %s %s %s\n", archive.Keyring, uri, suite, archive.Components)
		}
	}
	return list.String()
}

var transportOption = regexp.MustCompile(`(?i)^Acquire::(https?::|ftp::|Force|Retries|Check-)`)

// transportOptions keeps from the host's `apt-config dump` what it takes to
// reach its mirrors: proxies, certificates and the like, but no hooks or pins.
func transportOptions(dump string) string {
	var options strings.Builder
	options.WriteString(`APT::Architecture "amd64";
APT::Sandbox::User "root";
Acquire::Languages "none";
Acquire::Retries "3";
Dir::Etc::netrc "/etc/apt/auth.conf";
Dir::Etc::netrcparts "/etc/apt/auth.conf.d";
`)
	for line := range strings.Lines(dump) {
		if transportOption.MatchString(line) {
			options.WriteString(line)
		}
	}
	return options.String()
}

// kernelPackages follows a meta-package to the packages of its image and modules.
func (a *apt) kernelPackages(ctx context.Context) ([]string, error) {
	packages := []string{a.archive.Kernel}
	for i := 0; i < len(packages); i++ {
		out, err := a.cmd.Output(ctx, "apt-cache", "depends", "--important", packages[i])
		if err != nil {
			return nil, fmt.Errorf("find the package %s: %w", packages[i], err)
		}
		for _, name := range kernelDepends(string(out)) {
			if !slices.Contains(packages, name) {
				packages = append(packages, name)
			}
		}
	}
	return packages, nil
}

var kernelDependency = regexp.MustCompile(`^ [ |]Depends: (linux-(?:image|binary|modules)-\S+)`)

// kernelDepends reads the output of `apt-cache depends`, where a bar marks a
// dependency that the next line is an alternative to.
func kernelDepends(out string) (names []string) {
	alternative := false
	for line := range strings.Lines(out) {
		if m := kernelDependency.FindStringSubmatch(line); m != nil && !alternative {
			names = append(names, m[1])
		}
		if strings.Contains(line, "Depends: ") {
			alternative = strings.HasPrefix(line, " |")
		}
	}
	return names
}

// has reports whether the archive offers a package.
func (a *apt) has(ctx context.Context, name string) (bool, error) {
	out, err := a.cmd.Output(ctx, "apt-cache", "pkgnames", name)
	return slices.Contains(strings.Fields(string(out)), name), err
}

// unpack downloads packages, which apt verifies, and unpacks their files into
// a new directory under work. It runs none of their scripts.
func (a *apt) unpack(ctx context.Context, work string, progress io.Writer, packages ...string) (string, error) {
	dir, err := os.MkdirTemp(work, "")
	if err != nil {
		return "", err
	}
	fmt.Fprintf(progress, "    downloading %s\n", strings.Join(packages, ", "))
	cmd := a.cmd
	cmd.Dir = dir
	if err := cmd.Run(ctx, "apt-get", append([]string{"-q", "download"}, packages...)...); err != nil {
		return "", err
	}
	debs, err := globIn(dir, "*.deb")
	if err != nil {
		return "", err
	}
	root := filepath.Join(dir, "root")
	for _, deb := range debs {
		if err := cmd.Run(ctx, "dpkg-deb", "--extract", deb, root); err != nil {
			return "", err
		}
	}
	return root, nil
}
