package machine

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"

	"agentenv/ebpf"
	"agentenv/envd/api"
)

// Usage is what a guest says that it uses. Sizes are bytes.
type Usage struct {
	CPUCount uint16 `json:"cpu_count"`
	// CPUUsedPct is the average over all CPUs since the guest was last asked.
	CPUUsedPct float64 `json:"cpu_used_pct"`
	MemTotal   int64   `json:"mem_total"`
	MemUsed    int64   `json:"mem_used"`
	MemCache   int64   `json:"mem_cache"`
	DiskTotal  int64   `json:"disk_total"`
	DiskUsed   int64   `json:"disk_used"`
	// Net is not the guest's to say, and is left for the caller.
	Net Traffic `json:"-"`
}

// Traffic is the sums of a network's counters.
type Traffic struct{ SentBytes, ReceivedBytes, SentDrops, ReceivedDrops uint64 }

// Slot is the machine's network. Its counters can still be read once the machine has stopped.
func (m *Machine) Slot() *ebpf.Slot { return m.slot }

// OpenRanges are what the operator has opened to every guest.
func (r *Runtime) OpenRanges() []ebpf.OpenRange { return r.network.OpenRanges() }

// Usage asks the guest what it uses. token is its access token.
func (m *Machine) Usage(ctx context.Context, token string) (usage Usage, err error) {
	request := "GET /metrics HTTP/1.1\r\nHost: envd\r\nX-Access-Token: " + token + "\r\n\r\n"
	err = m.ask(ctx, request, maxReply, func(d *json.Decoder) error { return d.Decode(&usage) })
	return usage, err
}

// Events asks the guest for its latest events.
func (m *Machine) Events(ctx context.Context) (events []api.Event, err error) {
	request := "POST " + api.RouteEvents + " HTTP/1.1\r\nHost: envd\r\n" + api.ControlHeader + ": 1\r\nContent-Length: 0\r\n\r\n"
	// Twice the body's bound leaves room for the head and the chunks' framing.
	err = m.ask(ctx, request, 2*api.MaxEventsBytes, func(d *json.Decoder) (err error) {
		events, err = decodeEvents(d)
		return err
	})
	return events, err
}

// maxEvents is more than fit in an honest answer. Empty ones would take far
// more room here than on the wire.
const maxEvents = api.MaxEventsBytes / 32

func decodeEvents(d *json.Decoder) (events []api.Event, err error) {
	if first, err := d.Token(); err != nil || first != json.Delim('[') {
		return nil, errors.Join(errors.New("envd's events are not an array"), err)
	}
	for d.More() {
		if len(events) == maxEvents {
			return nil, fmt.Errorf("envd gave more than %d events", maxEvents)
		}
		events = append(events, api.Event{})
		if err := d.Decode(&events[len(events)-1]); err != nil {
			return nil, err
		}
	}
	_, err = d.Token() // fails if the array was cut off
	return events, err
}

// ask sends envd a request, and decodes a reply of at most limit bytes. Unlike
// control, it tries once.
func (m *Machine) ask(ctx context.Context, request string, limit int64, decode func(*json.Decoder) error) error {
	conn, err := m.dial(ctx, api.Port)
	if err != nil {
		return err
	}
	defer conn.Recycle() // which closes it, and leaves no TIME_WAIT for a poller to pile up
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if err := exchange(conn, request, limit, decode); err != nil {
		return errors.Join(ctx.Err(), err)
	}
	return nil
}

func exchange(conn io.ReadWriter, request string, limit int64, decode func(*json.Decoder) error) error {
	if _, err := io.WriteString(conn, request); err != nil {
		return err
	}
	resp, err := http.ReadResponse(bufio.NewReader(io.LimitReader(conn, limit)), nil) //nolint:bodyclose // closing would wait for a body that a guest need never end
	if err != nil {
		return err
	}
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("envd answered with status %d", resp.StatusCode)
	}
	return decode(json.NewDecoder(resp.Body))
}
