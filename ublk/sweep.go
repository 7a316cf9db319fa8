package ublk

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/ublk/internal/driver"
)

// The kernel closes a dead server's channels a little after the process has gone.
const (
	releaseWait = 3 * time.Second
	releasePoll = 10 * time.Millisecond
)

// Sweep deletes the devices with this server's tag that a dead server left. One
// that a live process still serves is left alone, and reported as EBUSY.
//
// If the server died with a whole queue in flight, older kernels, 6.12 among them,
// notice only when those requests time out, and Sweep waits up to 30 s for that.
func (c *Control) Sweep() error {
	c.life.RLock()
	defer c.life.RUnlock()
	if c.life.closed {
		return ErrClosed
	}
	ids, err := driver.List()
	if err != nil {
		return fmt.Errorf("ublk: list devices: %w", err)
	}
	deadline := time.Now().Add(releaseWait)
	return removeAll(ids, func(id uint32) error {
		if err := c.sweep(id, deadline); err != nil {
			return fmt.Errorf("ublk: sweep %s: %w", driver.DiskPath(id), err)
		}
		return nil
	})
}

func (c *Control) sweep(id uint32, deadline time.Time) error {
	channel, err := c.claim(id)
	for errors.Is(err, unix.EBUSY) {
		if time.Now().After(deadline) {
			return fmt.Errorf("a live server has the same owner tag: %w", err)
		}
		time.Sleep(releasePoll)
		channel, err = c.claim(id)
	}
	if channel == nil {
		return err
	}
	// The open channel keeps the number from being reused, so this look is final.
	orphan, err := c.isTagged(id)
	if orphan {
		err = errors.Join(c.driver.Stop(id), c.driver.Delete(id))
	}
	return errors.Join(err, channel.Close())
}

// claim opens the channel of a device that has this server's tag and no server.
// It returns nil for this Control's devices and for those with other tags.
func (c *Control) claim(id uint32) (*driver.Channel, error) {
	c.naming.Lock()
	defer c.naming.Unlock()
	if c.serves(id) {
		return nil, nil
	}
	if tagged, err := c.isTagged(id); !tagged {
		return nil, err
	}
	channel, err := driver.OpenChannel(id)
	if err != nil && !driver.Exists(id) {
		return nil, nil //nolint:nilerr // it has been deleted meanwhile
	}
	return channel, err
}

func (c *Control) isTagged(id uint32) (bool, error) {
	owner, err := c.driver.Owner(id)
	// ENODEV: it has gone. EINVAL: it is an unprivileged user's.
	if errors.Is(err, unix.ENODEV) || errors.Is(err, unix.EINVAL) {
		return false, nil
	}
	return err == nil && owner == c.owner, err
}
