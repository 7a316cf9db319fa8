package server

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"agentenv/host"
	"agentenv/internal/fsutil"
	"agentenv/internal/hostmem"
	"agentenv/internal/trust"
	"agentenv/proxy"
	"agentenv/repo"
)

// doctorPatience bounds each check that asks another machine.
const doctorPatience = 10 * time.Second

func doctorCommand(s *settings) *cobra.Command {
	cmd := &cobra.Command{Use: "doctor", Short: "Say what this machine lacks, and how to fix it", Args: cobra.NoArgs}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		options, err := s.hostOptions()
		if err != nil {
			return err
		}
		options.Serving = s.serving()
		findings := host.Doctor(cmd.Context(), options)
		if os.Geteuid() == 0 { // others may read neither the home nor the secrets
			findings = append(findings, s.examine(cmd.Context(), options.Serving)...)
		}
		if *asJSON {
			err = json.NewEncoder(cmd.OutOrStdout()).Encode(findings)
		} else {
			err = printFindings(cmd.OutOrStdout(), findings)
		}
		if slices.ContainsFunc(findings, func(f host.Finding) bool { return f.Level == host.Fail }) {
			return errors.New("this machine cannot run sandboxes yet")
		}
		return err
	}
	return cmd
}

func printFindings(w io.Writer, findings []host.Finding) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, f := range findings {
		fmt.Fprintf(table, "%s\t%s\t%s\n", f.Level, f.Name, strings.ReplaceAll(f.Detail, "\n", "; "))
		if f.Fix != "" {
			fmt.Fprintf(table, "\t\tfix: %s\n", f.Fix)
		}
	}
	return table.Flush()
}

// serving reports whether a server is using the home. Its address outlasts a crash, and its lock does not.
func (s *settings) serving() bool {
	if _, err := os.Stat(addressPath(s.home)); err != nil {
		return false
	}
	lock, err := fsutil.Lock(filepath.Join(s.home, "lock"))
	if err == nil {
		lock.Close()
	}
	return errors.Is(err, fsutil.ErrLocked)
}

// examine tries what the settings name. Each failure is one that would stop the server, or keep it out of its cluster.
func (s *settings) examine(ctx context.Context, serving bool) (findings []host.Finding) {
	for _, c := range []struct {
		name    string
		applies bool
		check   func(context.Context) (detail string, err error)
		fix     string
	}{
		{"memory", true, s.examineMemory, "lower memory-reserve-mb, or give the node more memory"},
		{"port", !serving, s.examinePort, "stop what is listening there, or set listen to another address of this machine"},
		{"certificate", s.tlsCert != "", s.examineCertificate, "set tls-cert and tls-key to a current certificate for *." + s.domain},
		{"repository", s.repository.backend == repoOSS, s.examineStore, "correct the oss settings, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"},
		{"shared repository", s.cluster.enabled(), s.examineShared, "give this node the repository that the cluster's others have"},
		{"cluster secret", s.cluster.enabled(), s.examineSecret, "give cluster-secret-file the secret that the cluster's other processes have"},
		{"etcd", s.cluster.enabled(), s.examineEtcd, "start etcd, open its port to this machine, or correct the etcd setting"},
	} {
		if !c.applies {
			continue
		}
		ctx, cancel := context.WithTimeout(ctx, doctorPatience)
		detail, err := c.check(ctx)
		cancel()
		if err != nil {
			findings = append(findings, host.Finding{Name: c.name, Level: host.Fail, Detail: err.Error(), Fix: c.fix})
		} else {
			findings = append(findings, host.Finding{Name: c.name, Detail: detail})
		}
	}
	return findings
}

func (s *settings) examineMemory(context.Context) (string, error) {
	meter, err := hostmem.Open()
	if err != nil {
		return "", err
	}
	memory, err := meter.Read()
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("%d MiB, of which %d are available", memory.Total>>20, memory.Available>>20),
		checkReserve(memory.Total, int64(s.admission.reserveMB)<<20)
}

func (s *settings) examineShared(context.Context) (string, error) {
	return "the repository is outside the home", s.checkShared()
}

func (s *settings) examinePort(context.Context) (string, error) {
	l, err := proxy.Listen(s.listen)
	if err != nil {
		return "", err
	}
	return s.listen + " is free", l.Close()
}

func (s *settings) examineCertificate(context.Context) (string, error) {
	c, err := s.openCertificate()
	if err != nil {
		return "", err
	}
	leaf := c.current.Leaf
	valid := fmt.Sprintf("valid from %s until %s", leaf.NotBefore.Format(time.DateOnly), leaf.NotAfter.Format(time.DateOnly))
	if now := time.Now(); now.Before(leaf.NotBefore) || now.After(leaf.NotAfter) {
		return "", errors.New("clients will refuse it, since it is " + valid)
	}
	return valid, nil
}

func (s *settings) examineStore(ctx context.Context) (string, error) {
	cfg := s.repository.config(s.home, "")
	return cfg.String() + " can be listed", repo.Reach(ctx, cfg)
}

func (s *settings) examineSecret(context.Context) (string, error) {
	_, err := trust.Load(s.cluster.secretFile)
	return "in " + s.cluster.secretFile, err
}

// examineEtcd only connects, since joining would write to it.
func (s *settings) examineEtcd(ctx context.Context) (string, error) {
	var failures error
	dialer := net.Dialer{Timeout: doctorPatience / time.Duration(len(s.cluster.etcd))}
	for _, endpoint := range s.cluster.etcd {
		u, _ := url.Parse(endpoint) // check vouches for it
		conn, err := dialer.DialContext(ctx, "tcp", u.Host)
		if err == nil {
			return endpoint + " takes connections", conn.Close()
		}
		failures = errors.Join(failures, err)
	}
	return "", failures
}
