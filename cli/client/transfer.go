package client

import (
	"fmt"
	"io"
	"path"
	"strings"

	"agentenv/internal/e2b"
	"agentenv/internal/ident"
)

// item is the name, in a staging directory, of what is being copied. A copy is
// made there and moved into place when it is whole.
const item = "item"

func stagingName() string { return ".aenv-" + ident.New() }

// nameIn is the name that source gets inside a directory. As with cp, one that
// ends in a dot has none, and stands for its contents.
func nameIn(source string) string {
	if name := path.Base(source); name != "/" && name != ".." && source != "~" && source != "~/" {
		return name
	}
	return "."
}

// complaint keeps the start of what a guest's program says about a failure.
type complaint struct{ text []byte }

func (c *complaint) Write(p []byte) (int, error) {
	c.text = append(c.text, p[:min(len(p), 1000-len(c.text))]...)
	return len(p), nil
}

// succeed waits for a program, and fails if it does.
func succeed(p *e2b.Attached, stdout io.Writer) error {
	var said complaint
	status, err := p.Wait(stdout, &said)
	if err != nil || status == 0 {
		return err
	}
	return fmt.Errorf("in the sandbox: %s (status %d)", strings.TrimSpace(string(said.text)), status)
}

// omissions tells the user of what a copy leaves out, without a flood.
type omissions struct {
	note  func(format string, args ...any)
	count int
}

func (o *omissions) add(name, why string) {
	const most = 20
	if o.count++; o.count <= most {
		o.note("Left out %.200s: %s", name, why)
	} else if o.count == most+1 {
		o.note("Left out others too")
	}
}

const notCopyable = "it is not a file, a directory or a link"
