package build

import (
	"fmt"
	"strconv"
	"strings"

	"agentenv/cli/build/dockerfile"
	"agentenv/internal/text"
)

// longestQuote is how much of an instruction is shown.
const longestQuote = 100

// stageLog tells of a build in the words of the Dockerfile, and not in those of
// the steps that it was translated into.
type stageLog struct {
	*display
	bar
	stage        *dockerfile.Stage
	start, ready dockerfile.Command
	prefix       string
	numbers      map[dockerfile.Origin]int // of FROM and the instructions that make steps, from 1

	step    string // the server's
	current dockerfile.Origin
}

func newStageLog(d *display, stage *dockerfile.Stage, start, ready dockerfile.Command, named bool) *stageLog {
	l := &stageLog{display: d, stage: stage, start: start, ready: ready, numbers: map[dockerfile.Origin]int{stage.From: 1}}
	for _, s := range stage.Steps {
		if l.numbers[s.Origin] == 0 {
			l.numbers[s.Origin] = len(l.numbers) + 1
		}
	}
	if named {
		l.prefix = stage.Name + " "
	}
	l.bar = d.countBar(l.prefix + "steps")
	l.set(0, int64(len(l.numbers)))
	return l
}

// origin is the instruction behind what the server calls a step. It is zero if there is none.
func (l *stageLog) origin(step string) dockerfile.Origin {
	if n, err := strconv.Atoi(step); err == nil && n >= 1 && n <= len(l.stage.Steps) {
		return l.stage.Steps[n-1].Origin
	}
	if step == "base" {
		return l.stage.From
	}
	return dockerfile.Origin{}
}

// show takes the first entry of each step for its title, which the instruction replaces.
func (l *stageLog) show(e entry) {
	isTitle, at, total := e.Step != l.step, l.origin(e.Step), len(l.numbers)
	l.step = e.Step
	switch {
	case e.Level == "error": // it comes again as the build's reason
	case !isTitle:
		l.sayf("  %s", e.Message)
	case at.File == "":
		l.sayf("%s", e.Message)
		l.set(int64(total), int64(total))
	case at != l.current:
		l.current = at
		cached := map[bool]string{true: " (cached)"}[strings.HasPrefix(e.Message, "CACHED ")]
		l.sayf("[%s%d/%d] %s%s", l.prefix, l.numbers[at], total, text.Shorten(at.Text, longestQuote), cached)
		l.set(int64(l.numbers[at]-1), int64(total))
	}
}

// explain puts a failure down to its instruction.
func (l *stageLog) explain(f *buildFailure) error {
	at, cause := l.origin(f.Step), f.Message
	const runFailed = "': command failed: " // before it is the script, which the user never wrote
	switch end := strings.LastIndex(cause, runFailed); {
	case end >= 0 && at.File != "":
		cause = cause[end+len(runFailed):]
	case strings.HasPrefix(cause, "the start command"):
		at, cause = l.start.Origin, cause+"; --no-start builds without running it"
	case strings.HasPrefix(cause, "the ready command"):
		at = l.ready.Origin
	}
	if at.File == "" {
		return fmt.Errorf("the build failed: %s", cause)
	}
	return at.Errorf("%s: %s", text.Shorten(at.Text, longestQuote), cause)
}
