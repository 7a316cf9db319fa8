package firecracker

import (
	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"

	"agentenv/envd/api"
	"agentenv/vmm"
	"agentenv/vmm/jail"
)

// bootRequests describe the hardware, and start it.
func bootRequests(shape vmm.Shape) []request {
	return []request{
		put("/machine-config", models.MachineConfiguration{
			VcpuCount: new(int64(shape.CPUs)), MemSizeMib: new(int64(shape.MemoryMB)), TrackDirtyPages: true,
		}),
		put("/boot-source", models.BootSource{
			KernelImagePath: new(jail.Kernel), InitrdPath: jail.Initramfs, BootArgs: vmm.KernelArgs + " reboot=k",
		}),
		drive("disk", jail.Disk, false),
		drive("tools", jail.Tools, true),
		put("/network-interfaces/eth0", models.NetworkInterface{
			IfaceID: new("eth0"), HostDevName: new(vmm.Tap), GuestMac: api.GuestMAC.String(),
		}),
		put("/balloon", balloonDevice{FreePageReporting: true}),
		put("/actions", models.InstanceActionInfo{ActionType: new(models.InstanceActionInfoActionTypeInstanceStart)}),
	}
}

// drive leaves the cache type at its default, in which the guest sends no
// flushes: only a capture makes a disk durable, and a capture flushes.
func drive(id, path string, readOnly bool) request {
	return put("/drives/"+id, models.Drive{DriveID: &id, PathOnHost: &path, IsReadOnly: &readOnly, IsRootDevice: new(false)})
}
