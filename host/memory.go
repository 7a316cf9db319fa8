package host

import (
	"context"
	"os"

	"agentenv/balloon"
)

const makeZram = "run `modprobe zram && zramctl --size 32G /dev/zram0 && mkswap /dev/zram0 && swapon -p 100 /dev/zram0`"

func (m *machine) checkSwap(_ context.Context, o Options) Finding {
	switch have := balloon.HostSwap(m.root); {
	case o.Swap == balloon.SwapNone:
		return fine("not used: reclaim-swap is none")
	case have == balloon.SwapCompressed:
		return fine("idle guests are paged out to compressed swap")
	case have == balloon.SwapNone:
		return problem(Warn, makeZram, "there is none with room, so what idle guests keep is not compressed")
	case o.Swap == balloon.SwapAny:
		return fine("idle guests are paged out to a disk")
	}
	return problem(Warn, "run `echo Y >/sys/module/zswap/parameters/enabled`, or "+makeZram, "it is a plain disk, so idle guests are not paged out")
}

func (m *machine) checkKSM(_ context.Context, o Options) Finding {
	switch running, err := balloon.Merging(m.root); {
	case !o.KSM:
		return fine("not used: the ksm setting is off")
	case err != nil:
		return problem(Fail, "use the distribution's kernel, or turn the ksm setting off", "this kernel has no KSM")
	case !running:
		return problem(Warn, "run `echo 1 >/sys/kernel/mm/ksm/run`", "it is not running, so no page is merged")
	}
	return fine("guests' identical pages are merged")
}

func (m *machine) checkPressure(context.Context, Options) Finding {
	if _, err := os.ReadFile(m.path("proc/pressure/memory")); err != nil {
		return problem(Warn, "boot with `psi=1`", "the kernel does not report memory stalls, so reclaim goes by available memory alone")
	}
	return fine("the kernel reports memory stalls")
}
