package e2b

import (
	"errors"

	"google.golang.org/protobuf/encoding/protowire"
)

// A process's input and output travel as protobuf, since JSON and base64 cost a
// guest more than all else that it does with them. The host does not import
// envd's generated code, so the few fields are numbered here, as in process.proto.

// message is an encoded message.
type message []byte

func (m message) with(field protowire.Number, value []byte) message {
	return protowire.AppendBytes(protowire.AppendTag(m, field, protowire.BytesType), value)
}

func (m message) withNumber(field protowire.Number, value uint64) message {
	return protowire.AppendVarint(protowire.AppendTag(m, field, protowire.VarintType), value)
}

// find returns a field's encoded value, or nil if it is missing or the message is malformed.
func (m message) find(field protowire.Number, kind protowire.Type) []byte {
	for len(m) > 0 {
		number, its, length := protowire.ConsumeField(m)
		if length < 0 {
			return nil
		}
		if number == field && its == kind {
			_, _, tag := protowire.ConsumeTag(m)
			return m[tag:length]
		}
		m = m[length:]
	}
	return nil
}

// get returns a field that is a message, a string or bytes. It is nil only if that is missing.
func (m message) get(field protowire.Number) message {
	value, _ := protowire.ConsumeBytes(m.find(field, protowire.BytesType))
	return value
}

func (m message) number(field protowire.Number) uint64 {
	value, _ := protowire.ConsumeVarint(m.find(field, protowire.VarintType))
	return value
}

// startRequest is a StartRequest.
func startRequest(p Program) message {
	config := message{}.with(1, []byte(p.Argv[0]))
	for _, arg := range p.Argv[1:] {
		config = config.with(2, []byte(arg))
	}
	for name, value := range p.Env {
		config = config.with(3, message{}.with(1, []byte(name)).with(2, []byte(value)))
	}
	request := message{}.with(1, config.with(4, []byte(p.Dir))).withNumber(4, protowire.EncodeBool(p.Stdin))
	if p.Terminal != nil {
		request = request.with(2, p.Terminal.pty())
	}
	return request
}

// pty is a PTY.
func (s Size) pty() message {
	return message{}.with(1, message{}.withNumber(1, uint64(s.Cols)).withNumber(2, uint64(s.Rows)))
}

// about begins any request whose first field selects a process.
func about(pid uint32) message { return message{}.with(1, message{}.withNumber(1, uint64(pid))) }

// inputRequest is a SendInputRequest.
func inputRequest(pid uint32, terminal bool, data []byte) message {
	field := protowire.Number(1)
	if terminal {
		field = 2
	}
	return about(pid).with(2, message{}.with(field, data))
}

// resizeRequest is an UpdateRequest.
func resizeRequest(pid uint32, size Size) message { return about(pid).with(2, size.pty()) }

// attachedEvent is a ProcessEvent. A keepalive sets nothing.
type attachedEvent struct {
	pid                 uint32
	stdout, stderr, pty []byte
	ended               bool
	status              int
}

// parseEvent reads a StartResponse.
func parseEvent(response message) (attachedEvent, error) {
	event := response.get(1)
	if event == nil {
		return attachedEvent{}, errors.New("the sandbox sent a message that is not an event")
	}
	start, data, end := event.get(1), event.get(2), event.get(3)
	return attachedEvent{
		pid:    uint32(start.number(1)),
		stdout: data.get(1), stderr: data.get(2), pty: data.get(3),
		ended: end != nil, status: shellStatus(int(protowire.DecodeZigZag(end.number(1))), string(end.get(3))),
	}, nil
}
