package template

import (
	"context"
	"errors"

	"agentenv/team"
)

// count is how many builds have a tag. Earlier ones go by themselves, and no user can delete them.
func (t record) count() int {
	builds := map[string]bool{}
	for _, build := range t.Tags {
		builds[build.BuildID] = true
	}
	return len(builds)
}

// Count is what counts against the team's quota: its snapshots, and its builds that have a tag. It reads them all.
func (c *Catalog) Count(ctx context.Context) (n int, err error) {
	records, err := c.shared.All(ctx)
	for _, t := range records {
		n += t.count()
	}
	return n, err
}

// CheckRoom says early that the quota would refuse a Put of this name, which may be empty, with these tags. It reserves nothing.
func (c *Catalog) CheckRoom(ctx context.Context, name string, tags []string) error {
	quota := c.Teams.Quota(c.Team)
	if _, limited := quota[team.Templates]; !limited {
		return nil
	}
	about, err := c.aboutNew(name)
	if err != nil {
		return err
	}
	t, unread := c.shared.Read(about.ID)
	total, err := c.Count(ctx)
	if err := errors.Join(unread, err); err != nil {
		return err
	}
	before := t.count()
	for _, tag := range tags {
		delete(t.Tags, tag)
	}
	if t.count() < before { // it takes another's place
		return nil
	}
	return quota.Allow(team.Templates, total, 1)
}
