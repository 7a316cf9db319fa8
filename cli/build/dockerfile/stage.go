package dockerfile

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"

	"agentenv/image"
)

var guestPlatform = regexp.MustCompile(`(?i)^((linux/)?(amd64|x86[-_]64)(/v\d)?|linux)?$`)

// Scratch is the image with nothing in it.
const Scratch = "scratch"

// stage is a Stage, and the state that its instructions leave.
type stage struct {
	*translator
	Stage
	index int
	vars  *scope
	shell []string
	at    Origin // the instruction in hand

	entrypoint, cmd []string
	startAt         Origin
	ownCmd          bool // cmd is not inherited
	healthcheck     Command
	trigger         *Origin // its first ONBUILD
}

// build translates a stage and has the plan build it.
func (t *translator) build(index int) (*stage, error) {
	s, err := t.translate(index)
	if err == nil && !slices.Contains(t.plan.Stages, &s.Stage) {
		t.plan.Stages = append(t.plan.Stages, &s.Stage)
	}
	return s, err
}

// located is an error that has its place, which may be in another stage.
type located struct{ error }

func (l located) Unwrap() error { return l.error }

func (o Origin) blame(err error) error {
	if errors.As(err, new(located)) {
		return err
	}
	return located{o.Errorf("%w", err)}
}

// translate is called only for the stages that the target needs, so the others
// may hold what cannot be built.
func (t *translator) translate(index int) (*stage, error) {
	if s := t.done[index]; s != nil {
		return s, nil
	}
	parsed := t.parsed[index]
	from := t.origin(parsed.Location, parsed.SourceCode)
	s, err := t.begin(index, from)
	if err != nil {
		return nil, from.blame(err)
	}
	s.index, s.Name = index, cmp.Or(parsed.Name, "stage-"+strconv.Itoa(index))
	for _, instruction := range parsed.Commands {
		s.at = t.origin(instruction.Location(), fmt.Sprint(instruction))
		if err := s.do(instruction); err != nil {
			return nil, s.at.blame(err)
		}
	}
	t.done[index] = s
	return s, nil
}

// begin does a FROM.
func (t *translator) begin(index int, from Origin) (*stage, error) {
	parsed := t.parsed[index]
	base, err := t.globals.resolve(parsed.BaseName)
	if err != nil {
		return nil, err
	}
	if base == "" {
		return nil, fmt.Errorf("%s is empty: FROM sees only the ARGs before the first stage", parsed.BaseName)
	}
	if wanted, err := t.globals.resolve(parsed.Platform); err != nil {
		return nil, err
	} else if !guestPlatform.MatchString(wanted) {
		return nil, fmt.Errorf("--platform=%s is not supported: sandboxes are linux/amd64", wanted)
	}
	if parent, ok := instructions.HasStage(t.parsed[:index], base); ok {
		return t.inherit(parent)
	}
	if _, err := image.Canonical(base); err != nil && base != Scratch {
		return nil, err
	}
	s := &stage{translator: t, Stage: Stage{Image: base, From: from}, at: from,
		vars: newScope(t.escape, false), shell: []string{"/bin/sh", "-c"}}
	var proxies []string
	for _, name := range slices.Sorted(maps.Keys(t.Args)) {
		if isProxyArg(name) {
			proxies = append(proxies, name, literal(t.Args[name]).forServer())
		}
	}
	if proxies != nil {
		s.step("ARG", proxies...)
	}
	return s, nil
}

func (t *translator) inherit(index int) (*stage, error) {
	parent, err := t.translate(index)
	if err != nil {
		return nil, err
	}
	if parent.trigger != nil {
		return nil, parent.trigger.blame(errors.New("ONBUILD is not supported: move its instruction to the stages that are FROM this one"))
	}
	s := *parent
	s.Steps, s.vars, s.ownCmd = slices.Clone(parent.Steps), parent.vars.clone(), false
	return &s, nil
}

func (s *stage) step(kind string, args ...string) *Step {
	step := &Step{Origin: s.at, Type: kind, Args: args}
	s.Steps = append(s.Steps, step)
	return step
}

func (s *stage) do(instruction instructions.Command) error {
	switch c := instruction.(type) {
	case *instructions.RunCommand:
		return s.run(c)
	case *instructions.CopyCommand:
		return s.copy(c)
	case *instructions.AddCommand:
		return s.add(c)
	case *instructions.EnvCommand:
		return s.env(c)
	case *instructions.ArgCommand:
		return s.arg(c)
	case *instructions.WorkdirCommand:
		return s.choose("WORKDIR", c.Path)
	case *instructions.UserCommand:
		return s.choose("USER", c.User)
	case *instructions.ShellCommand:
		s.shell = c.Shell
	case *instructions.CmdCommand:
		s.cmd, s.ownCmd, s.startAt = s.argv(c.ShellDependantCmdLine), true, s.at
	case *instructions.EntrypointCommand:
		s.setEntrypoint(c)
	case *instructions.HealthCheckCommand:
		s.setHealthcheck(c.Health.Test)
	case *instructions.OnbuildCommand:
		s.trigger = cmp.Or(s.trigger, new(s.at))
	case *instructions.ExposeCommand, *instructions.LabelCommand, *instructions.MaintainerCommand,
		*instructions.VolumeCommand, *instructions.StopSignalCommand:
	default:
		return fmt.Errorf("%s is not supported", strings.ToUpper(c.Name()))
	}
	return nil
}

// env expands every value before it sets any, so one does not see its neighbours.
func (s *stage) env(c *instructions.EnvCommand) error {
	var args []string
	values := map[string]word{}
	for _, pair := range c.Env {
		name, err := s.vars.resolve(pair.Key)
		if err != nil {
			return err
		}
		if name == "" || strings.Contains(name, "=") {
			return fmt.Errorf("%q cannot be the name of a variable", name)
		}
		if values[name], err = s.vars.expand(pair.Value); err != nil {
			return err
		}
		args = append(args, name, values[name].forServer())
	}
	for name, value := range values {
		s.vars.set(name, value)
	}
	s.step("ENV", args...)
	return nil
}

// arg makes a step of each argument, as each does see those before it.
func (s *stage) arg(c *instructions.ArgCommand) error {
	for _, arg := range c.Args {
		value, err := s.declare(s.vars, arg)
		if err != nil {
			return err
		}
		if value != nil {
			s.step("ARG", arg.Key, value.forServer())
		}
	}
	return nil
}

// choose does a WORKDIR or a USER.
func (s *stage) choose(kind, text string) error {
	value, err := s.vars.expand(text)
	if err != nil {
		return err
	}
	if value == literal("") { // the server would take it for the image's own
		return fmt.Errorf("%s %s is empty", kind, text)
	}
	s.step(kind, value.forServer())
	return nil
}
