package bench

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"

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
	spec   vmm.Spec
	slot   *ebpf.Slot
	envd   e2b.Envd
	diff   string
}

func (b *bare) prepare(index int, cleanup *undo.Stack) (_ *bareVM, err error) {
	name := fmt.Sprint("vm", index)
	v := &bareVM{floor: b, spec: vmm.Spec{
		Shape: b.Snapshot.Shape, UID: firstUID + index,
		Dir: filepath.Join(b.staging, name), Disk: filepath.Join(b.Dir, name), Tools: b.tools, Memory: b.memory,
	}}
	cleanup.Push(func() error { return os.RemoveAll(v.spec.Dir) })
	if err := os.Mkdir(v.spec.Dir, 0o700); err != nil {
		return nil, err
	}
	cleanup.Push(func() error { return os.RemoveAll(v.spec.Disk) })
	if err := copySparse(b.disk, v.spec.Disk); err != nil {
		return nil, err
	}
	if v.slot, err = b.Network.Attach(v.spec.UID); err != nil {
		return nil, err
	}
	cleanup.Push(v.slot.Close)
	cleanup.Do(v.stop)
	v.spec.Net = v.slot.Namespace()
	v.envd = e2b.Envd{
		HTTP: &http.Client{Transport: &http.Transport{}}, Token: ident.Secret(),
		URL: fmt.Sprintf("http://%s:%d", v.slot.Addr(), api.Port),
	}
	cleanup.Do(v.envd.HTTP.CloseIdleConnections)
	return v, nil
}

// restore returns when envd has answered.
func (v *bareVM) restore(ctx context.Context) (err error) {
	if v.VM, err = v.floor.Driver.Restore(ctx, v.spec, v.floor.saved); err != nil {
		return err
	}
	if err := v.slot.Ready(); err != nil {
		return err
	}
	return v.envd.Health(ctx)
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
