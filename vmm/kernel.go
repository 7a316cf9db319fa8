package vmm

// Kernel is what a VM boots.
type Kernel struct {
	Image     string // ELF
	Initramfs string
}

// KernelArgs are the kernel's arguments on every VMM.
//
// no-kvmapf: a snapshot taken with an asynchronous page fault outstanding
// would wait for it for ever. The other memory settings keep the guest from
// touching, and so from owning, pages that it does not use.
const KernelArgs = "console=ttyS0 loglevel=3 panic=-1 pci=off no-kvmapf " +
	"transparent_hugepage=madvise init_on_alloc=0 swiotlb=noforce " +
	"i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd cryptomgr.notests audit=0 nowatchdog"
