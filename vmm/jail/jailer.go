package jail

import (
	"debug/elf"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
)

// Firecracker's jailer starts as root in an outer root of ours, which holds little but the inner
// one. It makes a mount namespace whose root is the inner, adds the devices, limits open files,
// gives up root and runs its exec file.
//
// It first copies that file into the jail, which for Firecracker itself would take megabytes
// for each VM. So it is given a launcher of one page, which runs the binary that all share.
const (
	jailerPath   = "/jailer"
	launcherPath = "/firecracker" // older jailers insist on the name
	jailerID     = "vm"
	jailerBase   = "/jails"
	innerRoot    = jailerBase + launcherPath + "/" + jailerID + "/root"
)

// furnishOuter makes the outer root. Its links give the jailer its libraries, and show KillOrphans whose it is.
func furnishOuter(root string) error {
	errs := []error{os.MkdirAll(filepath.Join(root, innerRoot), 0o755)}
	for _, name := range []string{"/usr", "/lib", "/lib64", "/etc", Stage} {
		errs = append(errs, os.Symlink("."+innerRoot+name, filepath.Join(root, name)))
	}
	return errors.Join(append(errs, os.WriteFile(filepath.Join(root, launcherPath), launcher(Program), 0o755))...)
}

// underJailer is the command that has the jailer run Program with args.
func underJailer(uid int, args []string) []string {
	id := strconv.Itoa(uid)
	return append([]string{
		jailerPath, "--id", jailerID, "--exec-file", launcherPath, "--chroot-base-dir", jailerBase, "--uid", id, "--gid", id, "--",
	}, args...)
}

// launcher is an x86-64 program that becomes the one at path, with the same arguments. If it cannot, its status is the errno.
func launcher(path string) []byte {
	rest := []byte{
		0x48, 0x8d, 0x74, 0x24, 0x08, // lea rsi, [rsp+8]
		0x31, 0xd2, // xor edx, edx
		0xb8, 59, 0, 0, 0, // mov eax, SYS_execve
		0x0f, 0x05, // syscall
		0xf7, 0xd8, // neg eax
		0x89, 0xc7, // mov edi, eax
		0xb8, 60, 0, 0, 0, // mov eax, SYS_exit
		0x0f, 0x05, // syscall
	}
	first := []byte{0x48, 0x8d, 0x3d, byte(len(rest)), 0, 0, 0} // lea rdi, [the path, which follows the code]
	body := slices.Concat(first, rest, []byte(path), []byte{0})

	const address, headerSize, segmentSize = 0x400000, 64, 56
	size := uint64(headerSize + segmentSize + len(body))
	headers := struct {
		elf.Header64
		elf.Prog64
	}{
		elf.Header64{
			Ident: [elf.EI_NIDENT]byte{0x7f, 'E', 'L', 'F', byte(elf.ELFCLASS64), byte(elf.ELFDATA2LSB), byte(elf.EV_CURRENT)},
			Type:  uint16(elf.ET_EXEC), Machine: uint16(elf.EM_X86_64), Version: uint32(elf.EV_CURRENT),
			Entry: address + headerSize + segmentSize, Phoff: headerSize, Ehsize: headerSize, Phentsize: segmentSize, Phnum: 1,
		},
		elf.Prog64{Type: uint32(elf.PT_LOAD), Flags: uint32(elf.PF_R | elf.PF_X), Vaddr: address, Filesz: size, Memsz: size, Align: 4096},
	}
	file, _ := binary.Append(nil, binary.LittleEndian, headers) // fails only for a type of no fixed size
	return append(file, body...)
}
