package bench

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// The server and the client are processes of their own, so that every proxy pays alike for waking them.

const (
	roleServer = "server"
	roleClient = "client"

	smallBody = 256
	bulkBody  = 256 << 20
	blockSize = 256 << 10 // of each write, and at most of each read
	warmUp    = 200 * time.Millisecond
)

// ProxyEnd is the whole of the server's or the client's process.
func ProxyEnd(args []string, out io.Writer) error {
	switch {
	case len(args) == 1 && args[0] == roleServer:
		return serveBodies(os.NewFile(3, "listener"))
	case len(args) == 2 && args[0] == roleClient:
		var job clientJob
		if err := json.Unmarshal([]byte(args[1]), &job); err != nil {
			return err
		}
		tally, err := job.run()
		if err != nil {
			return err
		}
		return json.NewEncoder(out).Encode(tally)
	}
	return fmt.Errorf("%q is neither end of the proxy's benchmark", args)
}

// block is what bodies repeat.
type block []byte

func newBlock() block {
	b := make(block, blockSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // it never fails
	return b
}

func (b block) send(w io.Writer, size int64, count *atomic.Int64) error {
	for size > 0 {
		n, err := w.Write(b[:min(size, blockSize)])
		if size -= int64(n); err != nil {
			return err
		}
		count.Add(int64(n))
	}
	return nil
}

// receive checks the ends of each read, which shows any byte lost or repeated and costs next to nothing.
func (b block) receive(r io.Reader, room []byte, size int64, count *atomic.Int64) error {
	for at := int64(0); at < size; {
		n, err := r.Read(room[:min(size-at, blockSize)])
		if err != nil {
			return err
		}
		if room[0] != b[at%blockSize] || room[n-1] != b[(at+int64(n)-1)%blockSize] {
			return fmt.Errorf("the body is wrong near byte %d", at)
		}
		at += int64(n)
		count.Add(int64(n))
	}
	return nil
}

// exchange sends and receives at once, until either fails.
func (b block) exchange(conn net.Conn, r io.Reader, room []byte, count *atomic.Int64) error {
	failed := make(chan error, 2)
	go func() { failed <- b.send(conn, math.MaxInt64, count) }()
	go func() { failed <- b.receive(r, room, math.MaxInt64, count) }()
	return <-failed
}

// skipHead reads the rest of a head, and reports whether it ends the connection.
func skipHead(r *bufio.Reader) (last bool, err error) {
	for {
		line, err := r.ReadSlice('\n')
		if err != nil || len(line) == len("\r\n") {
			return last, err
		}
		last = last || bytes.EqualFold(line, []byte("Connection: close\r\n"))
	}
}

func serveBodies(listener *os.File) error {
	l, err := net.FileListener(listener)
	if err != nil {
		return err
	}
	b := newBlock()
	for {
		conn, err := l.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			_ = b.answer(conn) // the client reports what goes wrong
		}()
	}
}

func (b block) answer(conn net.Conn) error {
	const ok = "HTTP/1.1 200 OK\r\nContent-Type: application/octet-stream\r\nContent-Length: %d\r\n\r\n%s"
	r, small, room := bufio.NewReader(conn), fmt.Appendf(nil, ok, smallBody, b[:smallBody]), make([]byte, blockSize)
	var count atomic.Int64
	for {
		line, err := r.ReadSlice('\n')
		if err != nil {
			return err
		}
		_, path, _ := bytes.Cut(line, []byte("/"))
		path, _, _ = bytes.Cut(path, []byte(" "))
		work := Workload(path)
		if _, err = skipHead(r); err != nil {
			return err
		}
		switch work {
		case Download:
			_, err = fmt.Fprintf(conn, ok, bulkBody, "")
			err = cmp.Or(err, b.send(conn, bulkBody, &count))
		case Tunnel:
			_, err = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: bench\r\n\r\n")
			return cmp.Or(err, b.exchange(conn, r, room, &count))
		case Upload:
			if err := b.receive(r, room, bulkBody, &count); err != nil {
				return err
			}
			fallthrough
		default:
			_, err = conn.Write(small)
		}
		if err != nil {
			return err
		}
	}
}

// clientJob is one turn.
type clientJob struct {
	Address, Host, Token string
	Work                 Workload
	Connections          int
	Turn                 time.Duration
}

// tally is what a turn did after its warm-up: requests or bytes, and the seconds that passed and that the CPUs were busy.
type tally struct {
	Done          int64
	Seconds, Busy float64
	// Total includes the warm-up.
	Total int64
}

func (j clientJob) run() (tally, error) {
	ctx, fail := context.WithCancelCause(context.Background())
	defer fail(nil)
	var done atomic.Int64
	b := newBlock()
	for range j.Connections { // they end with the process
		go func() {
			for room := make([]byte, blockSize); ctx.Err() == nil; {
				if err := j.converse(b, room, &done); err != nil {
					fail(err)
				}
			}
		}()
	}
	time.Sleep(warmUp)
	idleBefore, cpus, errBefore := idleSeconds()
	start, before := time.Now(), done.Load()
	time.Sleep(j.Turn)
	idleAfter, _, errAfter := idleSeconds()
	t := tally{Total: done.Load(), Seconds: time.Since(start).Seconds()}
	t.Done, t.Busy = t.Total-before, float64(cpus)*t.Seconds-(idleAfter-idleBefore)
	return t, errors.Join(context.Cause(ctx), errBefore, errAfter)
}

// converse uses one connection for as long as it may.
func (j clientJob) converse(b block, room []byte, done *atomic.Int64) error {
	conn, err := net.Dial("tcp", j.Address)
	if err != nil {
		return err
	}
	defer conn.Close()
	method, extra, status := "GET", "", "HTTP/1.1 200 "
	switch j.Work {
	case Upload:
		method, extra = "PUT", fmt.Sprintf("Content-Length: %d\r\n", bulkBody)
	case Tunnel:
		extra, status = "Connection: Upgrade\r\nUpgrade: bench\r\n", "HTTP/1.1 101 "
	}
	request := fmt.Appendf(nil, "%s /%s HTTP/1.1\r\nHost: %s\r\nUser-Agent: aenv-bench\r\nAccept: */*\r\nE2b-Traffic-Access-Token: %s\r\n%s\r\n",
		method, j.Work, j.Host, j.Token, extra)
	var ignored atomic.Int64
	for r, last := bufio.NewReader(conn), false; !last; {
		if _, err = conn.Write(request); err == nil && j.Work == Upload {
			err = b.send(conn, bulkBody, done)
		}
		line, readErr := r.ReadSlice('\n')
		if err = cmp.Or(err, readErr); err != nil || !bytes.HasPrefix(line, []byte(status)) {
			return errors.Join(fmt.Errorf("the reply began %q", line), err)
		}
		if last, err = skipHead(r); err != nil {
			return err
		}
		switch j.Work {
		case Download:
			err = b.receive(r, room, bulkBody, done)
		case Tunnel:
			err = b.exchange(conn, r, room, done)
		case Upload:
			err = b.receive(r, room, smallBody, &ignored)
		default:
			err = b.receive(r, room, smallBody, &ignored)
			done.Add(1)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// idleSeconds sums, over the CPUs that this process may use, the time that they have not worked.
// The kernel times that exactly, whereas it only samples the rest.
func idleSeconds() (idle float64, cpus int, err error) {
	var allowed unix.CPUSet
	stat, err := os.ReadFile("/proc/stat")
	if err = errors.Join(err, unix.SchedGetaffinity(0, &allowed)); err != nil {
		return 0, 0, err
	}
	const idleField, waitField, stolenField, ticksPerSecond = 4, 5, 8, 100
	for line := range strings.Lines(string(stat)) {
		fields := strings.Fields(line)
		if len(fields) <= stolenField || !strings.HasPrefix(line, "cpu") {
			continue
		}
		if cpu, err := strconv.Atoi(fields[0][len("cpu"):]); err != nil || !allowed.IsSet(cpu) {
			continue
		}
		cpus++
		for _, field := range []int{idleField, waitField, stolenField} {
			ticks, err := strconv.ParseFloat(fields[field], 64)
			if err != nil {
				return 0, 0, err
			}
			idle += ticks / ticksPerSecond
		}
	}
	return idle, cpus, nil
}
