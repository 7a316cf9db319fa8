package qemu

import (
	"fmt"

	"agentenv/envd/api"
	"agentenv/vmm"
	"agentenv/vmm/jail"
)

// machineArgs describes the hardware, which must be the same at every restore of a state.
func (d *Driver) machineArgs(shape vmm.Shape) []string {
	const drive = "if=none,format=raw,file.locking=off,rerror=report"
	return []string{
		d.binary, "-nodefaults", "-no-user-config", "-display", "none", "-no-reboot",
		"-machine", "microvm,acpi=on,rtc=on,memory-backend=ram",
		// SeaBIOS 1.16.3 puts the ACPI tables at the top of memory, where an initramfs of some sizes overwrites them.
		"-bios", "qboot.rom",
		// With a thread for each CPU, one can run kernel code that another has just patched, and
		// the guest panics. A smaller translation cache runs real commands several times slower.
		"-accel", "tcg,thread=single,tb-size=128",
		"-cpu", "max,la57=off", "-smp", fmt.Sprint(shape.CPUs), "-m", fmt.Sprint(shape.MemoryMB),
		"-object", fmt.Sprintf("memory-backend-file,id=ram,size=%dM,mem-path=%s,share=off,merge=off,dump=off", shape.MemoryMB, jail.Memory),
		"-global", "virtio-mmio.force-legacy=false",
		"-drive", drive + ",id=disk,werror=report,file=" + jail.Disk, "-device", "virtio-blk-device,drive=disk",
		"-drive", drive + ",id=tools,readonly=on,file=" + jail.Tools, "-device", "virtio-blk-device,drive=tools",
		"-netdev", "tap,id=net,script=no,downscript=no,ifname=" + vmm.Tap,
		"-device", "virtio-net-device,netdev=net,guest_announce=off,mac=" + api.GuestMAC.String(),
		"-device", "virtio-balloon-device,free-page-reporting=on",
		"-chardev", "stdio,id=console,signal=off", "-serial", "chardev:console",
		"-chardev", "socket,id=monitor,fd=3,server=on,wait=off", "-mon", "chardev=monitor,mode=control",
	}
}
