// Package etcdtest runs a real etcd, from PATH, for tests and benchmarks.
package etcdtest

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"
)

// Server is an etcd of one member. It is not safe for concurrent use.
type Server struct {
	// Endpoint is its clients' URL.
	Endpoint string
	// Enter, if it is set, runs the start of its process, so that it can be in another network namespace.
	Enter func(start func() error) error

	dir, peers string
	cmd        *exec.Cmd
	exited     chan struct{}
}

// Start runs one on loopback, with its data in dir.
func Start(dir string) (*Server, error) {
	var addresses [2]string
	for i := range addresses {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		addresses[i] = l.Addr().String()
		l.Close()
	}
	s := New(dir, addresses[0], addresses[1])
	return s, s.Start()
}

// New describes one that listens on those addresses.
func New(dir, clients, peers string) *Server {
	return &Server{Endpoint: "http://" + clients, dir: dir, peers: "http://" + peers}
}

// Start starts it, with whatever data it had, and waits until it listens.
func (s *Server) Start() error {
	log, err := os.OpenFile(filepath.Join(s.dir, "etcd.log"), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := exec.Command("etcd", "--data-dir", s.data(), "--listen-client-urls", s.Endpoint, "--advertise-client-urls", s.Endpoint,
		"--listen-peer-urls", s.peers, "--initial-advertise-peer-urls", s.peers, "--initial-cluster", "default="+s.peers,
		"--heartbeat-interval", "20", "--election-timeout", "200")
	cmd.Stdout, cmd.Stderr = log, log
	start := cmd.Start
	if s.Enter != nil {
		start = func() error { return s.Enter(cmd.Start) }
	} else {
		cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	}
	if err := start(); err != nil {
		return fmt.Errorf("start etcd, which `scripts/tools.sh test` provides: %w", err)
	}
	exited := make(chan struct{})
	s.cmd, s.exited = cmd, exited
	go func() {
		defer close(exited)
		_ = cmd.Wait() // it is always killed
	}()
	return s.await(log.Name())
}

func (s *Server) await(log string) error {
	for limit := time.After(time.Minute); ; {
		conn, err := net.DialTimeout("tcp", s.Endpoint[len("http://"):], time.Second)
		if err == nil {
			return conn.Close()
		}
		select {
		case <-time.After(10 * time.Millisecond):
			continue
		case <-s.exited:
		case <-limit:
		}
		s.Kill()
		said, _ := os.ReadFile(log)
		return errors.Join(errors.New("etcd did not start"), err, errors.New(string(said)))
	}
}

// PID is that of its process.
func (s *Server) PID() int { return s.cmd.Process.Pid }

// Kill ends it as a crash would.
func (s *Server) Kill() {
	_ = s.cmd.Process.Kill() // it may have ended
	<-s.exited
}

// Wipe deletes the data of one that has been killed.
func (s *Server) Wipe() error { return os.RemoveAll(s.data()) }

func (s *Server) data() string { return filepath.Join(s.dir, "etcd") }
