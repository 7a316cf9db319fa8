package e2e

import (
	"fmt"
	"testing"

	"agentenv/internal/testenv"
)

func TestChurnStaysBounded(t *testing.T) {
	slow(t)
	rounds, megabytes := 17, int64(20)
	if testenv.InLab() {
		rounds, megabytes = 9, 4
	}
	s := newServer(t)
	before := bytesUnder(s.path("repo/layers"))
	stored := func() int64 { return bytesUnder(s.path("repo/layers")) - before }
	b := s.create(nil)
	b.remember("first", 1)
	var first int64
	for round := range rounds {
		want := b.run(fmt.Sprintf("dd if=/dev/urandom of=churn bs=1M count=%d iflag=fullblock conv=notrunc,fsync status=none && cksum <churn", megabytes))
		b.pause()
		if round%4 == 0 { // the others resume while they are being committed
			b.awaitDurable()
			if round == 0 {
				first = stored()
				between(t, "bytes of the first pause", first, megabytes<<20, (2*megabytes+64)<<20)
			}
			eventually(t, func() error {
				if now := stored(); now >= 3*first {
					return fmt.Errorf("round %d leaves %d bytes, and the first left %d", round, now, first)
				}
				return nil
			})
		}
		b.resume()
		equal(t, b.run("dd if=churn bs=1M iflag=direct status=none | cksum; cksum <churn"), want+"\n"+want) // from the disk, and from memory
	}
	b.recall("first")
	b.kill()
	eventually(t, func() error { return takeInventory(t, s).differs(s.idle) })
	equal(t, stored(), 0)
}
