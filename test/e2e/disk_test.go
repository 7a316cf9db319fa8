package e2e

import (
	"strings"
	"testing"
)

// running counts the processes that startSleeper left.
const running = "$(grep -lsa '^sleep.86400' /proc/[0-9]*/cmdline | wc -l)"

func (b box) startSleeper() { b.run("setsid sleep 86400 >/dev/null 2>&1 </dev/null &") }

func (b box) pauseMode() string {
	var detail struct{ PauseMode string }
	b.s.call("GET", b.Path(), nil, &detail)
	return detail.PauseMode
}

// Nothing here syncs: every file must be on the disk because the server saw to it.
func TestDiskAlone(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	b := s.create(object{"envVars": object{"KEPT": "yes"}})
	b.startSleeper()
	const report = "echo $(cat note /run/kept) $KEPT $USER " + running
	const bootID = "cat /proc/sys/kernel/random/boot_id"
	boot := b.run("echo one >note; sudo chown -R user /run && rm -rf /run/* && echo run >/var/run/kept; " + bootID)

	var disk struct{ SnapshotID string }
	s.call("POST", b.Path()+"/snapshots", object{"memory": false}, &disk)
	equal(t, b.run("echo two >>note; "+report), "one two run yes user 1")
	b.pause() // over a disk that was cut without the memory
	b.post("/connect", object{"memory": false, "timeout": lifetime})
	equal(t, b.run("echo three >>note; "+report), "one two three run yes user 0")
	equal(t, b.run(bootID) == boot, false)

	b.startSleeper()
	b.post("/pause", object{"memory": false})
	equal(t, b.pauseMode(), "filesystem")
	s.restart()
	b.resume()
	equal(t, b.run(report), "one two three run yes user 0")
	b.kill()
	equal(t, s.create(object{"templateID": disk.SnapshotID}).run(report), "one run yes user 0")
}

func TestAnotherShapeKeepsOnlyTheDisk(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	b := s.create(nil)
	b.startSleeper()
	b.run("echo unsynced >note")
	snapshot := b.snapshot()
	small := s.create(object{
		"templateID": snapshot, "metadata": object{"aenv.cpuCount": "1", "aenv.memoryMB": "300"}, "autoPause": true, "autoPauseMemory": false,
	})
	const report = "echo $(cat note) $(nproc) $(awk '/MemTotal/ {print $2 < 300 * 1024}' /proc/meminfo) " + running
	equal(t, small.run(report), "unsynced 1 1 0")
	equal(t, small.info().MemoryMB, 300)

	small.post("/timeout", object{"timeout": 0})
	small.awaitState("paused")
	equal(t, small.pauseMode(), "filesystem")
	s.restart()
	small.resume()
	equal(t, small.fork(1)[0].run(report), "unsynced 1 1 0")
	equal(t, strings.Count(s.read("server.log"), "booting a kernel"), 1)
}
