package bench

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"syscall"
	"time"
)

// peer is another proxy. It is spared the routing and the token check.
type peer struct {
	name, program string
	// config takes the number of CPUs, the address to listen on, the server's address and a directory.
	config string
	args   func(dir, config string) []string
}

var peers = []peer{
	{"nginx", "nginx", `daemon off;
worker_processes %[1]d;
pid %[4]s/pid;
events { worker_connections 4096; }
http {
	access_log off;
	client_body_temp_path %[4]s; proxy_temp_path %[4]s; fastcgi_temp_path %[4]s; uwsgi_temp_path %[4]s; scgi_temp_path %[4]s;
	keepalive_requests 1000000000;
	client_max_body_size 0;
	proxy_http_version 1.1;
	proxy_max_temp_file_size 0;
	proxy_request_buffering off;
	upstream guest { server %[3]s; keepalive 1024; keepalive_requests 1000000000; }
	server {
		listen %[2]s reuseport;
		location = /requests {
			proxy_pass http://guest;
			proxy_set_header Connection "";
		}
		location / {
			proxy_pass http://guest;
			proxy_set_header Connection $http_connection;
			proxy_set_header Upgrade $http_upgrade;
			proxy_buffering off;
			proxy_buffer_size 256k;
			proxy_buffers 4 256k;
			client_body_buffer_size 256k;
		}
	}
}
`, func(dir, config string) []string { return []string{"-e", "stderr", "-p", dir, "-c", config} }},

	{"HAProxy", "haproxy", `global
	nbthread %[1]d
	maxconn 2048
	maxpipes 1024
	tune.pipesize 1048576
defaults
	mode http
	timeout connect 10s
	timeout client 1m
	timeout server 1m
	option http-keep-alive
	option splice-request
	option splice-response
	http-reuse always
listen bench
	bind %[2]s
	server guest %[3]s
`, func(_, config string) []string { return []string{"-db", "-f", config} }},
}

// find looks in /usr/sbin too, which is not on every PATH.
func (p peer) find() (path, version string, err error) {
	if path, err = exec.LookPath(p.program); err != nil {
		if path, err = exec.LookPath("/usr/sbin/" + p.program); err != nil {
			return "", "", fmt.Errorf("%s is not installed", p.program)
		}
	}
	said, err := exec.Command(path, "-v").CombinedOutput()
	if err != nil {
		return "", "", fmt.Errorf("%s -v: %w: %s", path, err, said)
	}
	return path, string(regexp.MustCompile(`\d+(\.\d+)+`).Find(said)), nil
}

// start returns once the peer listens.
func (p peer) start(ctx context.Context, path string, server netip.AddrPort) (address string, stop func() error, err error) {
	l, err := net.Listen("tcp4", "127.0.0.1:0")
	if err != nil {
		return "", nil, err
	}
	address = l.Addr().String()
	l.Close() // nothing else in this namespace will take the port
	dir, err := os.MkdirTemp("", "aenv-bench-")
	if err != nil {
		return "", nil, err
	}
	config := filepath.Join(dir, "config")
	var text []byte
	text = fmt.Appendf(text, p.config, runtime.NumCPU(), address, server, dir)
	if err := os.WriteFile(config, text, 0o600); err != nil {
		return "", nil, errors.Join(err, os.RemoveAll(dir))
	}
	process, err := startChild(exec.Command(path, p.args(dir, config)...))
	if err != nil {
		return "", nil, errors.Join(err, os.RemoveAll(dir))
	}
	stop = func() error { return errors.Join(process.stop(), os.RemoveAll(dir)) }
	for {
		conn, err := net.Dial("tcp4", address)
		if err == nil {
			return address, stop, conn.Close()
		}
		select {
		case <-time.After(5 * time.Millisecond):
			continue
		case <-process.exited:
		case <-ctx.Done():
		}
		return "", nil, errors.Join(ctx.Err(), err, stop())
	}
}

// child is a process that should run until it is stopped.
type child struct {
	cmd    *exec.Cmd
	said   bytes.Buffer
	exited chan struct{}
}

func startChild(cmd *exec.Cmd) (*child, error) {
	c := &child{cmd: cmd, exited: make(chan struct{})}
	cmd.Stdout, cmd.Stderr = &c.said, &c.said
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGTERM}
	started := make(chan error)
	go func() {
		runtime.LockOSThread() // the signal comes when this thread ends
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		if started <- err; err == nil {
			_ = cmd.Wait() // stop reports an early end
			close(c.exited)
		}
	}()
	return c, <-started
}

func (c *child) stop() error {
	select {
	case <-c.exited:
		return fmt.Errorf("%s ended early, with %v: %s", c.cmd.Path, c.cmd.ProcessState, c.said.Bytes())
	default:
	}
	err := syscall.Kill(-c.cmd.Process.Pid, syscall.SIGKILL)
	<-c.exited
	return err
}
