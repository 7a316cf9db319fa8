// Package seaweed runs SeaweedFS as a throwaway S3 store, for tests and benchmarks.
package seaweed

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"golang.org/x/sys/unix"

	"agentenv/internal/isolate"
	"agentenv/internal/osthread"
)

// What every store has. Program is also the name of its process.
const (
	Program = "weed"
	Region  = "us-east-1"
	Bucket  = "aenv"
)

// Server is a running store. Its objects are in memory, and go with it. It dies with this process.
type Server struct {
	URL                  string
	AccessKey, SecretKey string
	// Client reaches it directly.
	Client *minio.Client

	process *os.Process
	exited  chan struct{}
	log     bytes.Buffer // may be read once it has exited
}

// Start starts a store with one empty bucket, on loopback. It takes 16 s, nearly all idle.
// The program must have called isolate.Enter.
func Start(ctx context.Context) (_ *Server, err error) {
	if !isolate.Entered() {
		return nil, errors.New("SeaweedFS is started only in a network namespace with no uplink")
	}
	program, err := exec.LookPath(Program)
	if err != nil {
		return nil, fmt.Errorf("SeaweedFS is not installed (`scripts/tools.sh test` puts it in .cache/bin): %w", err)
	}
	args := []string{
		"-logtostderr", "server", "-dir=/tmp", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none",
		"-master.volumeSizeLimitMB=4096", "-volume.max=64", "-volume.minFreeSpace=0",
		"-s3", "-s3.config=/tmp/s3.json", "-s3.port.iceberg=0",
	}
	addresses, err := freeAddresses(8)
	if err != nil {
		return nil, err
	}
	for i, flag := range []string{"s3.port", "s3.port.grpc", "master.port", "master.port.grpc", "volume.port", "volume.port.grpc", "filer.port", "filer.port.grpc"} {
		args = append(args, fmt.Sprintf("-%s=%d", flag, addresses[i].Port))
	}
	s := &Server{URL: "http://" + addresses[0].String(), AccessKey: rand.Text(), SecretKey: rand.Text(), exited: make(chan struct{})}
	s.Client, err = minio.New(addresses[0].String(), &minio.Options{Creds: credentials.NewStaticV4(s.AccessKey, s.SecretKey, ""), Region: Region, MaxRetries: 1})
	if err != nil {
		return nil, err
	}
	started := make(chan error, 1)
	go func() {
		defer close(s.exited)
		started <- osthread.Run(func() error { return s.run(program, args, started) })
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	if err := s.await(ctx); err != nil {
		s.Close()
		return nil, fmt.Errorf("SeaweedFS did not start: %w\n%s", err, s.log.Bytes()[max(0, s.log.Len()-2000):])
	}
	return s, nil
}

// freeAddresses keeps below the ports that the kernel hands out, which another socket could take meanwhile.
func freeAddresses(n int) (addresses []*net.TCPAddr, err error) {
	for port := 21000; len(addresses) < n && port < 22000; port++ {
		var l net.Listener
		if l, err = net.Listen("tcp", fmt.Sprint("127.0.0.1:", port)); err == nil {
			addresses, err = append(addresses, l.Addr().(*net.TCPAddr)), l.Close()
		}
	}
	return addresses, err
}

// run gives the store a /tmp of its own, since it always puts sockets there, and keeps
// its thread until the store exits, since the thread's end would kill it.
func (s *Server) run(program string, args []string, started chan<- error) error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return err
	}
	binary, err := os.Open(program) // which may itself be under /tmp
	if err != nil {
		return err
	}
	defer binary.Close()
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	if err := unix.Mount("tmpfs", "/tmp", "tmpfs", 0, "mode=0700"); err != nil {
		return err
	}
	identity := fmt.Sprintf(`{"identities": [{"name": "aenv", "actions": ["Admin"], "credentials": [{"accessKey": %q, "secretKey": %q}]}]}`, s.AccessKey, s.SecretKey)
	if err := errors.Join(os.WriteFile("/tmp/s3.json", []byte(identity), 0o600), os.Symlink("/proc/self/fd/3", "/tmp/"+Program)); err != nil {
		return err
	}
	cmd := exec.Command("/tmp/"+Program, args...)
	cmd.Dir, cmd.Env, cmd.ExtraFiles = "/tmp", []string{"HOME=/tmp"}, []*os.File{binary}
	cmd.Stderr, cmd.SysProcAttr = &s.log, &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL, Setpgid: true}
	if err := cmd.Start(); err != nil {
		return err
	}
	s.process = cmd.Process
	started <- nil
	return cmd.Wait()
}

// await returns once the store has taken two objects: it takes the first at once, and then no more until it is 15 s old.
func (s *Server) await(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	put := func() error {
		_, err := s.Client.PutObject(ctx, Bucket, "ready", strings.NewReader("x"), 1, minio.PutObjectOptions{})
		return err
	}
	for {
		err := s.Client.MakeBucket(ctx, Bucket, minio.MakeBucketOptions{})
		if err == nil || minio.ToErrorResponse(err).Code == minio.BucketAlreadyOwnedByYou {
			if err = errors.Join(put(), put()); err == nil {
				return s.Client.RemoveObject(ctx, Bucket, "ready", minio.RemoveObjectOptions{})
			}
		}
		select {
		case <-time.After(20 * time.Millisecond):
		case <-s.exited:
			return errors.New("it exited")
		case <-ctx.Done():
			return err
		}
	}
}

// Env has the variables that give a program the store's key.
func (s *Server) Env() []string {
	return []string{"AWS_ACCESS_KEY_ID=" + s.AccessKey, "AWS_SECRET_ACCESS_KEY=" + s.SecretKey, "AWS_SESSION_TOKEN="}
}

// Export sets those variables in this process, for repo.Open and for its children.
func (s *Server) Export() (err error) {
	for _, variable := range s.Env() {
		name, value, _ := strings.Cut(variable, "=")
		err = errors.Join(err, os.Setenv(name, value))
	}
	return err
}

// Close ends the store.
func (s *Server) Close() {
	_ = s.process.Kill() // fails only if it has gone
	<-s.exited
}
