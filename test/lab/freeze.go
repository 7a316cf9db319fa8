package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"time"

	"agentenv/test/lab/internal/wire"
)

// nudgeEvery is the longest that a lost interrupt holds the machine up.
const nudgeEvery = 100 * time.Millisecond

// nudge interrupts the machine until it is stopped.
//
// QEMU 7.2 emulates VMRUN by changing the processor's word of pending interrupts
// without the lock (helper_vmrun), which can erase one that another thread has just
// raised. It stays in the APIC until the next one comes. If it was the timer's, which
// is set anew each time it fires, no other may ever come, and the machine freezes.
func (m *machine) nudge() {
	for m.nudges.Send(wire.Message{Kind: wire.Nudge}) == nil {
		time.Sleep(nudgeEvery)
	}
}

var errFrozen = errors.New("it has frozen")

// port is the host's end of one. A read fails if the machine says nothing for too long.
type port struct {
	*os.File
	silence time.Duration
}

func (p port) Read(b []byte) (int, error) {
	_ = p.SetReadDeadline(time.Now().Add(p.silence)) // the read reports a closed file
	n, err := p.File.Read(b)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = fmt.Errorf("%w: its init has been silent for %v", errFrozen, p.silence)
	}
	return n, err
}

const (
	monitorWait = 10 * time.Second
	questions   = `{"execute": "qmp_capabilities"}
{"execute": "human-monitor-command", "arguments": {"command-line": "info registers"}, "id": "registers"}
{"execute": "human-monitor-command", "arguments": {"command-line": "info lapic"}, "id": "last"}`
)

// telling matches the lines that say where the processor is, and which interrupts wait.
var telling = regexp.MustCompile(`(?m)^([RE]IP=|CR0=|Timer|ISR|IRR)[^\r\n]*`)

// describeProcessor asks QEMU about the first processor. It can be called once.
func (m *machine) describeProcessor() string {
	_ = m.monitor.SetDeadline(time.Now().Add(monitorWait)) // the write reports a closed file
	_, err := io.WriteString(m.monitor, questions)
	var lines []string
	for replies := json.NewDecoder(m.monitor); err == nil; {
		var reply struct {
			ID     string
			Return any
		}
		err = replies.Decode(&reply)
		text, _ := reply.Return.(string)
		lines = append(lines, telling.FindAllString(text, -1)...)
		if reply.ID == "last" {
			return "its processor has " + strings.Join(strings.Fields(strings.Join(lines, ", ")), " ")
		}
	}
	return fmt.Sprintf("QEMU's monitor does not answer (%v)", err)
}
