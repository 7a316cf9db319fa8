// Package dockerfile translates a Dockerfile into the steps of template builds.
//
// It asks no server, so every mistake that can be seen in the file or in its
// context is found before anything is sent. What it cannot know is the ENV of a
// base image: a word that may depend on that is left for the server to expand.
package dockerfile

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"

	"agentenv/cli/build/bundle"
	"agentenv/cli/build/lines"
)

// Options is all that a Dockerfile's meaning depends on, besides its text.
type Options struct {
	Context *bundle.Context
	Args    map[string]string
	Target  string // empty for the last stage
}

// Plan is what to build.
type Plan struct {
	// Stages ends with the target. Before each come the stages that it copies from.
	Stages []*Stage
	// Start and Ready are the target's commands, for bash. Either may be empty.
	Start, Ready Command
	Warnings     []string
}

// Stage is one build. A stage that is FROM another starts with that one's Steps,
// the very same values, and the server's cache saves running them again.
type Stage struct {
	Name  string // stage-N, if it has no name
	Image string
	From  Origin
	Steps []*Step
}

// Origin is the instruction that something came from.
type Origin struct {
	lines.Place
	Text string
}

// Step is a step as the server takes it, but for the source of a COPY, which is
// one of Files, FromStage and FromImage.
type Step struct {
	Origin
	Type      string
	Args      []string
	Files     *bundle.Bundle
	FromStage *Stage
	FromImage string
	// KeepOwner leaves the files with the owners that they have in Files.
	KeepOwner bool
}

// Command is a start or ready command.
type Command struct {
	Origin
	Script string
}

// translator holds what the stages of one file share.
type translator struct {
	Options
	ctx     context.Context
	file    string
	escape  rune
	parsed  []instructions.Stage
	globals *scope
	done    map[int]*stage
	plan    Plan
}

// Translate plans the build of a Dockerfile. file is its name, for messages.
func Translate(ctx context.Context, file string, data []byte, o Options) (*Plan, error) {
	t := &translator{Options: o, ctx: ctx, file: file, done: map[int]*stage{}}
	globals, err := t.parse(data)
	if err != nil {
		return nil, err
	}
	if err := t.declareGlobals(globals); err != nil {
		return nil, err
	}
	index, err := t.target()
	if err != nil {
		return nil, err
	}
	target, err := t.build(index)
	if err != nil {
		return nil, err
	}
	t.plan.Start, t.plan.Ready = target.startCommand(), target.healthcheck
	t.warnOfUnusedArgs(globals)
	return &t.plan, nil
}

// parse returns the ARGs that come before any stage.
func (t *translator) parse(data []byte) (globals []*instructions.ArgCommand, err error) {
	text, err := lines.Decode(t.file, data)
	if err != nil {
		return nil, err
	}
	result, err := parser.Parse(strings.NewReader(text))
	if located, ok := errors.AsType[*parser.LocationError](err); ok {
		if err.Error() == "unterminated heredoc" {
			err = fmt.Errorf("%w: its last line must be its delimiter alone, with no space before or after", err)
		}
		return nil, t.place(located.Locations[0]).Errorf("%w", err)
	} else if err != nil {
		return nil, fmt.Errorf("%s: %w", t.file, err)
	}
	t.escape = result.EscapeToken
	for _, node := range result.AST.Children {
		instruction, err := parseInstruction(node)
		if arg, ok := instruction.(*instructions.ArgCommand); ok && err == nil && len(t.parsed) == 0 {
			globals = append(globals, arg)
		} else if err == nil {
			err = t.add(instruction)
		}
		if err != nil {
			return nil, t.place(node.Location()).Errorf("%w", err)
		}
	}
	if len(t.parsed) == 0 {
		return nil, fmt.Errorf("%s has no FROM", t.file)
	}
	return globals, nil
}

func parseInstruction(node *parser.Node) (any, error) {
	text := node.Original
	for _, heredoc := range node.Heredocs {
		text += heredoc.Content
	}
	instruction, err := instructions.ParseInstruction(node)
	switch instruction.(type) {
	case *instructions.LabelCommand, *instructions.MaintainerCommand: // they are not sent
	default:
		err = errors.Join(err, lines.CheckUTF8(text))
	}
	return instruction, err
}

func (t *translator) add(instruction any) error {
	switch instruction := instruction.(type) {
	case *instructions.Stage:
		if _, taken := instructions.HasStage(t.parsed, instruction.Name); taken && instruction.Name != "" {
			return fmt.Errorf("there is a stage called %s already", instruction.Name)
		}
		t.parsed = append(t.parsed, *instruction)
	case instructions.Command:
		if len(t.parsed) == 0 {
			return fmt.Errorf("%s comes before any FROM", strings.ToUpper(instruction.Name()))
		}
		t.parsed[len(t.parsed)-1].AddCommand(instruction)
	}
	return nil
}

func (t *translator) place(location []parser.Range) lines.Place {
	return lines.Place{File: t.file, Line: max(1, location[0].Start.Line)}
}

func (t *translator) origin(location []parser.Range, text string) Origin {
	return Origin{t.place(location), strings.Join(strings.Fields(text), " ")}
}

func (t *translator) target() (int, error) {
	if t.Target == "" {
		return len(t.parsed) - 1, nil
	}
	if index, ok := instructions.HasStage(t.parsed, t.Target); ok {
		return index, nil
	}
	var names []string
	for _, s := range t.parsed {
		if s.Name != "" {
			names = append(names, s.Name)
		}
	}
	return 0, fmt.Errorf("%s has no stage called %s: its named stages are %v", t.file, t.Target, names)
}

// platform is what Docker declares before the first line. Guests are of one kind.
var platform = map[string]string{"PLATFORM": "linux/amd64", "OS": "linux", "OSVERSION": "", "ARCH": "amd64", "VARIANT": ""}

func (t *translator) declareGlobals(globals []*instructions.ArgCommand) error {
	t.globals = newScope(t.escape, true)
	for name, value := range platform {
		t.globals.set("BUILD"+name, literal(value))
		t.globals.set("TARGET"+name, literal(value))
	}
	for _, instruction := range globals {
		for _, arg := range instruction.Args {
			if _, err := t.declare(t.globals, arg); err != nil {
				return t.place(instruction.Location()).Errorf("%w", err)
			}
		}
	}
	return nil
}

// declare does an ARG. It returns nil if that gives the variable no value.
func (t *translator) declare(in *scope, arg instructions.KeyValuePairOptional) (*word, error) {
	value, has := t.globals.values[arg.Key]
	if given, ok := t.Args[arg.Key]; ok {
		value = literal(given)
	} else if arg.Value != nil {
		var err error
		if value, err = in.expand(*arg.Value); err != nil {
			return nil, err
		}
	} else if !has {
		in.declared[arg.Key] = true
		return nil, nil
	}
	in.set(arg.Key, value)
	return &value, nil
}

// isProxyArg reports whether name is one of the arguments that need no ARG.
func isProxyArg(name string) bool {
	return slices.Contains([]string{"http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"}, strings.ToLower(name))
}

func (t *translator) warnOfUnusedArgs(declarations []*instructions.ArgCommand) {
	for _, s := range t.parsed {
		for _, instruction := range s.Commands {
			if arg, ok := instruction.(*instructions.ArgCommand); ok {
				declarations = append(declarations, arg)
			}
		}
	}
	unused := maps.Clone(t.Args)
	for _, instruction := range declarations {
		for _, arg := range instruction.Args {
			delete(unused, arg.Key)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(unused)) {
		if !isProxyArg(name) {
			t.plan.Warnings = append(t.plan.Warnings, fmt.Sprintf("%s has no ARG %s, so that --build-arg does nothing", t.file, name))
		}
	}
}
