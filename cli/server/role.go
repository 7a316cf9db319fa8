package server

import (
	"errors"
	"os"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// role is the settings of a cluster's process that is no node, and so has no home.
type role struct {
	config, listen string
	log            logSettings
	cluster        clusterSettings
}

// newRole defines them for a command, and has them loaded, with any other flag of its own, before it runs.
func newRole(cmd *cobra.Command, listen, aboutListen string) *role {
	r, f := new(role), cmd.Flags()
	f.StringVar(&r.config, "config", "", "TOML `file` of settings")
	f.StringVar(&r.listen, "listen", listen, aboutListen)
	r.cluster.define(f)
	f.Lookup("etcd").Usage = "`URLs` of the cluster's etcd"
	r.log.define(f)
	cmd.Long += "\n\nEach setting is also a variable (--etcd-prefix is AENV_ETCD_PREFIX) and a key of\n" +
		"the configuration file (etcd_prefix). A flag beats a variable, which beats the file."
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if err := r.load(f, os.LookupEnv, cmd.Name()); err != nil {
			return err
		}
		r.log.apply()
		return nil
	}
	return r
}

func (r *role) load(flags *pflag.FlagSet, lookup func(string) (string, bool), command string) error {
	if err := setFromVariables(flags, lookup); err != nil {
		return err
	}
	if r.config != "" {
		data, err := os.ReadFile(r.config)
		if err == nil {
			err = setFromFile(flags, r.config, data, command)
		}
		if err != nil {
			return err
		}
	}
	return errors.Join(checkListen(r.listen), r.cluster.check())
}
