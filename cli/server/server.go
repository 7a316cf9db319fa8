// Package server is the commands that prepare a host and run a server on it:
// their settings, and the wiring of every other package into a node.
package server

import (
	"context"
	"os"

	"github.com/spf13/cobra"

	"agentenv/image"
	"agentenv/storage"
)

const aboutSettings = "Each setting is also a variable (--base-cpus is AENV_BASE_CPUS) and a key of\n" +
	"the configuration file (base_cpus). A flag beats a variable, which beats the file."

// Commands returns the commands. Each of a host's takes every setting.
func Commands() (commands []*cobra.Command) {
	for _, build := range []func(*settings) *cobra.Command{serveCommand, setupCommand, doctorCommand, envCommand, benchCommand} {
		s := new(settings)
		cmd := build(s)
		if cmd.Long == "" {
			cmd.Long = cmd.Short + "."
		}
		cmd.Long += "\n\n" + aboutSettings
		flags := cmd.PersistentFlags()
		s.define(flags)
		cmd.PreRunE = func(*cobra.Command, []string) error {
			if err := s.load(flags, os.LookupEnv); err != nil {
				return err
			}
			s.log.apply()
			return nil
		}
		for _, sub := range cmd.Commands() {
			sub.PreRunE = cmd.PreRunE
		}
		commands = append(commands, cmd)
	}
	return append(commands, gatewayCommand(), schedulerCommand(), storageCommand())
}

const storageCommandName = "storage-process"

// storageCommand takes only the log's settings, and no signal stops it: the server does,
// once the guests that depend on it are safe.
func storageCommand() *cobra.Command {
	var log logSettings
	cmd := &cobra.Command{
		Use:    storageCommandName,
		Hidden: true,
		PreRun: func(*cobra.Command, []string) { log.apply() },
		RunE:   func(_ *cobra.Command, args []string) error { return storage.Serve(args, streaming) },
	}
	log.define(cmd.Flags())
	return cmd
}

// streaming lets the storage process read the layers of streamed images.
func streaming(cfg storage.Config) storage.Registries {
	streamer := image.Registries{Mirrors: cfg.Mirrors}.Streamer(cfg.Repo.Timeout)
	return func(source storage.Source, size int64) (func(context.Context, []byte, int64) error, error) {
		blob, err := streamer.Blob(source.Repository, source.Digest, size, source.Anonymous)
		return blob.Fetch, err
	}
}
