package build

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"agentenv/cli/build/bundle"
	"agentenv/cli/build/dockerfile"
	"agentenv/cli/internal/session"
)

// buildOptions is the flags of aenv build.
type buildOptions struct {
	shape
	name, file, target     string
	startCmd, readyCmd     string
	args                   []string
	noCache, pull, noStart bool
}

func buildCommand() *cobra.Command {
	var o buildOptions
	cmd := &cobra.Command{
		Use:   "build [CONTEXT] --name NAME[:TAG]",
		Short: "Build a template from a Dockerfile",
		Long: `Build a template from a Dockerfile. CONTEXT is the directory that COPY reads, by default this one.

ENTRYPOINT and CMD are started at the end of the build, and HEALTHCHECK says when they
are ready. They are then running already in each sandbox that the template starts.`,
		Example: "  aenv build --name app\n  aenv build ./task --name task:v2 --build-arg PYTHON=3.12 --no-start",
		Args:    cobra.MaximumNArgs(1),
		RunE:    o.run,
		ValidArgsFunction: func(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
			return nil, cobra.ShellCompDirectiveFilterDirs
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&o.name, "name", "", "the `template`, as NAME[:TAG]")
	flags.StringVarP(&o.file, "file", "f", "", "the `Dockerfile`; - is standard input (default CONTEXT/Dockerfile)")
	flags.StringArrayVar(&o.args, "build-arg", nil, "set an ARG, as `NAME=VALUE`, or as NAME to take it from the environment")
	flags.StringVar(&o.target, "target", "", "the `stage` to build (default the last)")
	flags.BoolVar(&o.noCache, "no-cache", false, "run every step again")
	flags.BoolVar(&o.pull, "pull", false, "ask registries for newer images, even of those that are stored")
	flags.StringVar(&o.startCmd, "start-cmd", "", "start this `command` instead of ENTRYPOINT and CMD")
	flags.StringVar(&o.readyCmd, "ready-cmd", "", "wait for this `command` to succeed instead of HEALTHCHECK")
	flags.BoolVar(&o.noStart, "no-start", false, "start nothing: ignore ENTRYPOINT, CMD and HEALTHCHECK")
	o.define(flags)
	cmd.MarkFlagsMutuallyExclusive("no-start", "start-cmd")
	_ = cmd.MarkFlagRequired("name") // it fails only for a flag that does not exist
	return cmd
}

func (o *buildOptions) run(cmd *cobra.Command, args []string) error {
	if err := cmp.Or(checkTemplateName(o.name), positive(cmd.Flags(), "cpu", "memory")); err != nil {
		return err
	}
	plan, err := o.plan(cmd, append(args, ".")[0])
	if err != nil {
		return err
	}
	r, err := connect(cmd)
	if err != nil {
		return err
	}
	built, err := newBuilder(r, o, plan).build(cmd.Context())
	r.close()
	if err != nil {
		return interrupted(cmd.Context(), err)
	}
	result := struct {
		Name string `json:"name"`
		build
	}{o.name, built}
	return session.Print(cmd, result, []string{"NAME", "TEMPLATE", "BUILD"}, [][]string{{o.name, built.TemplateID, built.BuildID}})
}

func (o *buildOptions) plan(cmd *cobra.Command, dir string) (*dockerfile.Plan, error) {
	args, err := buildArgs(o.args, os.LookupEnv)
	if err != nil {
		return nil, err
	}
	if info, err := os.Stat(dir); err == nil && !info.IsDir() {
		return nil, fmt.Errorf("%s is not a directory: name a Dockerfile with -f", dir)
	}
	file := cmp.Or(o.file, defaultDockerfile(dir))
	context, err := bundle.Open(dir, file+".dockerignore", filepath.Join(dir, ".dockerignore"))
	if err != nil {
		return nil, err
	}
	file, data, err := readInput(cmd, file)
	if errors.Is(err, fs.ErrNotExist) && o.file == "" {
		return nil, fmt.Errorf("%s has no Dockerfile: name one with -f", dir)
	} else if err != nil {
		return nil, err
	}
	plan, err := dockerfile.Translate(cmd.Context(), file, data, dockerfile.Options{Context: context, Args: args, Target: o.target})
	if err == nil {
		o.override(plan)
	}
	return plan, err
}

func defaultDockerfile(dir string) string {
	for _, name := range []string{"Dockerfile", "dockerfile", "Containerfile", "e2b.Dockerfile"} {
		if _, err := os.Lstat(filepath.Join(dir, name)); err == nil {
			return filepath.Join(dir, name)
		}
	}
	return filepath.Join(dir, "Dockerfile")
}

func buildArgs(flags []string, lookup func(string) (string, bool)) (map[string]string, error) {
	args := map[string]string{}
	for _, flag := range flags {
		name, value, given := strings.Cut(flag, "=")
		if name == "" {
			return nil, errors.New("a --build-arg has no name: write NAME=VALUE")
		}
		if !given {
			value, given = lookup(name)
		}
		if given {
			args[name] = value
		}
	}
	return args, nil
}

// override applies the flags about the start and ready commands.
func (o *buildOptions) override(plan *dockerfile.Plan) {
	if o.noStart || o.startCmd != "" {
		plan.Start = dockerfile.Command{Script: o.startCmd}
	}
	if o.readyCmd != "" || plan.Start.Script == "" { // with nothing started, a HEALTHCHECK would never pass
		plan.Ready = dockerfile.Command{Script: o.readyCmd}
	}
	// The server would wait 20 seconds. One is enough to hear of a command that cannot start.
	if plan.Start.Script != "" && plan.Ready.Script == "" {
		plan.Ready.Script = "sleep 1 || true" // an image may have no sleep
	}
}
