package cgroup

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// leaf is a cgroup in each hierarchy.
type leaf struct {
	name    string
	places  Places
	written map[string]string // by file, so that the same limits cost nothing
	memory  int64             // its limit
	shared  int64             // bytes of tmpfs, when last measured
}

func newLeaf(tree Places, name string) (*leaf, error) {
	l := &leaf{name: name, places: Places{}, written: map[string]string{}}
	for controller, p := range tree {
		l.places[controller] = p.child(name)
	}
	for _, p := range l.places.distinct() {
		if err := os.Mkdir(p.Dir, 0o755); err != nil {
			l.remove()
			return nil, err
		}
	}
	return l, nil
}

func (l *leaf) remove() {
	for _, p := range l.places.distinct() {
		removeSoon(p.Dir)
	}
}

func (l *leaf) enter(attr *syscall.SysProcAttr) (done func(), err error) {
	done = func() {}
	for _, p := range l.places.distinct() {
		if p.V1 {
			err = write(p.file("tasks"), "0") // a thread that moves only itself waits for no other
		} else if attr.CgroupFD, err = unix.Open(p.Dir, unix.O_PATH|unix.O_CLOEXEC, 0); err == nil {
			attr.UseCgroupFD, done = true, func() { _ = unix.Close(attr.CgroupFD) }
		}
		if err != nil {
			return done, fmt.Errorf("enter %s: %w", p.Dir, err)
		}
	}
	return done, nil
}

func (l *leaf) limit(limits Limits) error {
	return errors.Join(l.limitCPU(limits.CPUs), l.limitMemory(l.shared+limits.Memory), l.set(Tasks, "pids.max", limits.Tasks))
}

func (l *leaf) limitCPU(cpus int) error {
	if !l.places[CPU].V1 {
		return errors.Join(l.set(CPU, "cpu.max", cpus*period), l.set(CPU, "cpu.weight", cpus*100))
	}
	err := l.set(CPU, "cpu.cfs_quota_us", cpus*period)
	if errors.Is(err, unix.EINVAL) { // an ancestor allows less
		err = l.set(CPU, "cpu.cfs_quota_us", -1)
	}
	return errors.Join(err, l.set(CPU, "cpu.shares", cpus*1024))
}

func memoryLimitFile(p Place) string {
	if p.V1 {
		return "memory.limit_in_bytes"
	}
	return "memory.max"
}

func (l *leaf) limitMemory(limit int64) error {
	if err := l.set(Memory, memoryLimitFile(l.places[Memory]), limit); err != nil {
		return err
	}
	if l.memory = limit; l.places[Memory].V1 {
		return nil
	}
	if err := l.set(Memory, "memory.swap.max", limit); !errors.Is(err, fs.ErrNotExist) { // a kernel may have no swap
		return err
	}
	return nil
}

func (l *leaf) set(controller, file string, value any) error {
	p, ok := l.places[controller]
	text := fmt.Sprint(value)
	if !ok || l.written[file] == text {
		return nil
	}
	err := write(p.file(file), text)
	if err == nil {
		l.written[file] = text
	}
	return err
}

func (l *leaf) measure() (err error) {
	l.shared, err = l.count("memory.stat", "shmem")
	return err
}

func (l *leaf) kills() int64 {
	file := "memory.events"
	if l.places[Memory].V1 {
		file = "memory.oom_control"
	}
	kills, _ := l.count(file, "oom_kill") // it only adds to an explanation
	return kills
}

// count reads one line of a memory controller's table.
func (l *leaf) count(file, name string) (int64, error) {
	p, ok := l.places[Memory]
	if !ok {
		return 0, nil
	}
	table, err := os.ReadFile(p.file(file))
	if err != nil {
		return 0, err
	}
	for line := range bytes.Lines(table) {
		if number, ok := bytes.CutPrefix(line, []byte(name+" ")); ok {
			return strconv.ParseInt(string(bytes.TrimSpace(number)), 10, 64)
		}
	}
	return 0, fmt.Errorf("%s has no %s", p.file(file), name)
}

func write(path, text string) error {
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return &os.PathError{Op: "open", Path: path, Err: err}
	}
	defer func() { _ = unix.Close(fd) }()
	for {
		if _, err := unix.Write(fd, []byte(text)); err == nil {
			return nil
		} else if !errors.Is(err, unix.EINTR) {
			return &os.PathError{Op: "write " + text + " to", Path: path, Err: err}
		}
	}
}
