package sleep

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

func TestASleepEndsWithItsTimeOrItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 25*time.Second)
		defer cancel()
		start, whole := time.Now(), 0
		for For(ctx, 10*time.Second) {
			whole++
		}
		if took := time.Since(start); whole != 2 || took != 25*time.Second {
			t.Errorf("%d whole sleeps in %v", whole, took)
		}
		for range 100 {
			if OrErr(ctx, 0) == nil {
				t.Fatal("the context's end went unreported")
			}
		}
	})
}
