package build

import (
	"fmt"
	"io"
	"regexp"
	"strings"
	"sync"

	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"

	"agentenv/cli/internal/session"
)

// display shows lines, and on a terminal bars below them. It is safe for concurrent use.
type display struct {
	bars *mpb.Progress // nil off a terminal

	mu  sync.Mutex
	out io.Writer
}

func newDisplay(out io.Writer) *display {
	if !session.IsTerminal(out) {
		return &display{out: out}
	}
	bars := mpb.New(mpb.WithOutput(out), mpb.WithWidth(30))
	return &display{bars: bars, out: bars}
}

// close takes the bars away.
func (d *display) close() {
	if d.bars != nil {
		d.bars.Shutdown()
	}
}

func (d *display) sayf(format string, args ...any) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for line := range strings.Lines(strings.TrimRight(fmt.Sprintf(format, args...), "\n") + "\n") {
		fmt.Fprintln(d.out, tame(line))
	}
}

var controlSequence = regexp.MustCompile(`\x1b\[[0-?]*[ -/]*[@-~]`)

// tame returns what a terminal would be left showing of a guest's line, with
// nothing in it that could drive one.
func tame(line string) string {
	line = strings.TrimRight(controlSequence.ReplaceAllString(line, ""), "\r\n")
	cells := strings.Split(line[strings.LastIndexByte(line, '\r')+1:], "\t")
	for i, cell := range cells {
		cells[i] = session.Printable(cell)
	}
	return strings.Join(cells, "\t")
}

// bar is a progress bar, which off a terminal is nothing. It stays until it is removed.
type bar struct{ drawn *mpb.Bar }

func (d *display) bytesBar(label string) bar {
	return d.bar(label, decor.Any(func(s decor.Statistics) string { return session.Size(s.Current) + " / " + session.Size(s.Total) }))
}

func (d *display) countBar(label string) bar { return d.bar(label, decor.CountersNoUnit("%d / %d")) }

func (d *display) bar(label string, counters decor.Decorator) bar {
	if d.bars == nil {
		return bar{}
	}
	// It fails only if the terminal has gone, and then there is no bar.
	drawn, _ := d.bars.Add(0, mpb.BarStyle().Build(),
		mpb.PrependDecorators(decor.Name(keepEnd(tame(label), 26), decor.WCSyncSpaceR)),
		mpb.AppendDecorators(counters, decor.Elapsed(decor.ET_STYLE_GO, decor.WCSyncSpace)))
	return bar{drawn}
}

// keepEnd keeps the end, which is where the names of images differ.
func keepEnd(text string, width int) string {
	if runes := []rune(text); len(runes) > width {
		return "…" + string(runes[len(runes)-width+1:])
	}
	return text
}

func (b bar) set(done, total int64) {
	if b.drawn != nil {
		b.drawn.SetTotal(total, false)
		b.drawn.SetCurrent(done)
	}
}

// Write advances the bar by the length of p.
func (b bar) Write(p []byte) (int, error) {
	if b.drawn != nil {
		b.drawn.IncrBy(len(p))
	}
	return len(p), nil
}

func (b bar) remove() {
	if b.drawn != nil {
		b.drawn.Abort(true)
		b.drawn.Wait()
	}
}
