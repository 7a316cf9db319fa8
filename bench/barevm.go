package bench

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"agentenv/ebpf"
	"agentenv/envd/api"
	"agentenv/internal/e2b"
	"agentenv/internal/ident"
	"agentenv/internal/sleep"
	"agentenv/internal/undo"
	"agentenv/vmm"
)

// firstUID is that of the first bare VMM, below the range that the server uses.
const firstUID = 0x7000_0000

// bareVM is a VMM with plain files for its memory and its disk.
type bareVM struct {
	vmm.VM // nil until restore
	floor  *bare
	site   vmm.Site
	spec   vmm.Spec
	slot   *ebpf.Slot
	envd   e2b.Envd
	spare  vmm.Spare // its jail, until it starts
	diff   string
	loaded time.Time
}

func (b *bare) prepare(index int, disk string, cleanup *undo.Stack) (_ *bareVM, err error) {
	name := fmt.Sprint("vm", index)
	v := &bareVM{
		floor: b, site: vmm.Site{UID: firstUID + index, Dir: filepath.Join(b.staging, name), Unconfined: true},
		spec: vmm.Spec{Shape: b.Snapshot.Shape, Disk: disk, Tools: b.tools, Memory: b.memory},
	}
	cleanup.Push(func() error { return os.RemoveAll(v.site.Dir) })
	if err := os.Mkdir(v.site.Dir, 0o700); err != nil {
		return nil, err
	}
	if v.slot, err = b.Network.Attach(v.site.UID); err != nil {
		return nil, err
	}
	cleanup.Push(v.slot.Close)
	cleanup.Do(v.stop)
	v.site.Net = v.slot.Namespace()
	v.envd = e2b.Envd{
		HTTP: &http.Client{Transport: &http.Transport{}}, Token: ident.Secret(),
		URL: fmt.Sprintf("http://%s:%d", v.slot.Addr(), api.Port),
	}
	cleanup.Do(v.envd.HTTP.CloseIdleConnections)
	if v.spare, err = b.Driver.Prepare(context.Background(), v.site, b.saved.Version, false); err != nil {
		return nil, err
	}
	return v, nil
}

func (v *bareVM) takeSpare() (spare vmm.Spare) {
	spare, v.spare = v.spare, nil
	return spare
}

// restore returns when envd has answered.
func (v *bareVM) restore(ctx context.Context) (err error) {
	if v.VM, err = v.takeSpare().Restore(ctx, v.spec, v.floor.saved); err != nil {
		return err
	}
	v.loaded = time.Now()
	if err := v.slot.Ready(); err != nil {
		return err
	}
	return v.envd.Health(ctx)
}

// boot returns when envd has mounted the disk.
func (v *bareVM) boot(ctx context.Context) (err error) {
	if v.VM, err = v.takeSpare().Boot(ctx, v.spec, v.floor.Kernel); err != nil {
		return err
	}
	if err := v.slot.Ready(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	// A connection's own retries come a second or more apart, which would add to the floor. So new
	// ones are begun beside it, fifty for each doubling of the time.
	listening, listens := context.WithCancel(ctx)
	defer listens()
	for listening.Err() == nil {
		go func() {
			dialer := net.Dialer{Timeout: time.Second}
			if conn, err := dialer.DialContext(listening, "tcp", strings.TrimPrefix(v.envd.URL, "http://")); err == nil {
				conn.Close()
				listens()
			}
		}()
		sleep.For(listening, time.Millisecond+time.Since(v.Timeline().Born)/70) // the call below fails if ctx has ended
	}
	return v.envd.Control(ctx, api.RouteRoot, nil)
}

// init lets commands run. It is no part of any floor.
func (v *bareVM) init(ctx context.Context) error {
	return v.envd.Init(ctx)
}

func (v *bareVM) pause(ctx context.Context) error {
	if err := v.Freeze(ctx); err != nil {
		return err
	}
	diff, err := v.Save(ctx)
	v.diff = diff.Path
	return err
}

func (v *bareVM) snapshot(ctx context.Context) error {
	if err := v.pause(ctx); err != nil {
		return err
	}
	return v.Thaw(ctx)
}

func (v *bareVM) stop() {
	if spare := v.takeSpare(); spare != nil {
		spare.Discard()
	}
	if v.VM != nil {
		v.Kill()
		<-v.Done()
	}
}
