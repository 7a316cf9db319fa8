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
	diff   string
	loaded time.Time
}

func (b *bare) prepare(index int, disk string, cleanup *undo.Stack) (_ *bareVM, err error) {
	name := fmt.Sprint("vm", index)
	v := &bareVM{
		floor: b, site: vmm.Site{UID: firstUID + index, Dir: filepath.Join(b.staging, name)},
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
	return v, nil
}

// restore returns when envd has answered.
func (v *bareVM) restore(ctx context.Context) (err error) {
	spare, err := v.floor.Driver.Prepare(ctx, v.site, v.floor.saved.Version, false)
	if err != nil {
		return err
	}
	if v.VM, err = spare.Restore(ctx, v.spec, v.floor.saved); err != nil {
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
	spare, err := v.floor.Driver.Prepare(ctx, v.site, v.floor.Driver.Version(), false)
	if err != nil {
		return err
	}
	if v.VM, err = spare.Boot(ctx, v.spec, v.floor.Kernel); err != nil {
		return err
	}
	if err := v.slot.Ready(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	// A connection's own retries come a second or more apart, which would add to the floor.
	for {
		dialer := net.Dialer{Timeout: 200 * time.Millisecond}
		conn, err := dialer.DialContext(ctx, "tcp", strings.TrimPrefix(v.envd.URL, "http://"))
		if err == nil {
			defer conn.Close()
			return v.envd.Control(ctx, api.RouteRoot, nil)
		}
		if err := sleep(ctx, 20*time.Millisecond); err != nil {
			return v.Explain(err)
		}
	}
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
	if v.VM != nil {
		v.Kill()
		<-v.Done()
	}
}
