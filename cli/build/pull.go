package build

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"agentenv/cli/internal/session"
)

// puller is the options of a pull.
type puller struct {
	shape
	name, as, list string
	diskMB, jobs   int
	refresh        bool
}

func pullCommand() *cobra.Command {
	var p puller
	cmd := &cobra.Command{
		Use:   "pull {IMAGE | -f LIST}",
		Short: "Convert container images, so that sandboxes start from them at once",
		Long: `Convert container images, so that sandboxes start from them at once.

IMAGE is in a registry, which the server asks with this user's Docker credentials,
or it is the path of a docker save archive, an OCI layout or a tar of one.

LIST has an image on each line, and after it a template's name if one is to be made.
Images that are stored already are skipped, so running it again resumes.`,
		Example: "  aenv pull python:3.12 --name python\n  aenv pull ./task.tar\n  aenv pull -f images.txt -j 8",
		Args:    cobra.MaximumNArgs(1),
		RunE:    p.run,
	}
	flags := cmd.Flags()
	flags.StringVar(&p.name, "name", "", "also make the `template` NAME[:TAG] of the image")
	flags.StringVar(&p.as, "as", "", "the `image` to take from an archive, or the name to give its only one")
	flags.StringVarP(&p.list, "file", "f", "", "pull the images in this `list`; - is standard input")
	flags.IntVarP(&p.jobs, "jobs", "j", 4, "how many of a list's images to pull at once")
	flags.BoolVar(&p.refresh, "refresh", false, "pull a list's images even if they are stored")
	flags.IntVar(&p.diskMB, "disk", 0, "the size of the image's disk in `MiB` (default: the server's choice)")
	p.define(flags)
	return cmd
}

func (p *puller) run(cmd *cobra.Command, args []string) error {
	switch err := positive(cmd.Flags(), "cpu", "memory", "disk", "jobs"); {
	case err != nil:
		return err
	case (p.list == "") == (len(args) == 0):
		return errors.New("name one image, or a list of them with -f")
	case p.list == "":
		return p.one(cmd, args[0])
	case p.name != "" || p.as != "":
		return errors.New("--name and --as are for one image: in a list, write a template's name after its image")
	}
	return p.many(cmd)
}

// pulled is what became of a job.
type pulled struct {
	Image      string `json:"image"`
	Status     string `json:"status"` // pulled, skipped or failed
	Digest     string `json:"digest,omitempty"`
	DiskSizeMB int    `json:"diskSizeMB,omitempty"`
	Template   string `json:"template,omitempty"`
	TemplateID string `json:"templateID,omitempty"`
	Error      string `json:"error,omitempty"`
}

func printPulled(cmd *cobra.Command, value any, results ...pulled) error {
	var rows [][]string
	for _, result := range results {
		rows = append(rows, []string{result.Image, short(result.Digest), result.Status, result.Template})
	}
	return session.Print(cmd, value, []string{"IMAGE", "DIGEST", "STATUS", "TEMPLATE"}, rows)
}

func (p *puller) one(cmd *cobra.Command, text string) (err error) {
	j := job{template: p.name}
	if cmd.Flags().Changed("name") {
		err = checkTemplateName(p.name)
	} else if p.shape != (shape{}) {
		err = errors.New("--cpu and --memory are a template's: name one with --name")
	}
	if err != nil {
		return err
	}
	if j.source, err = findSource(text, "", p.as); err != nil {
		return err
	}
	r, err := connect(cmd)
	if err != nil {
		return err
	}
	p.refresh = true
	result, err := p.pull(cmd.Context(), r, j, func() watcher { return &byLayer{display: r.display} })
	r.close()
	if err != nil {
		return interrupted(cmd.Context(), err)
	}
	return printPulled(cmd, result, result)
}

func (p *puller) pull(ctx context.Context, r remote, j job, watch func() watcher) (pulled, error) {
	img, skipped, err := p.image(ctx, r, j.source, watch)
	result := pulled{Image: j.name, Status: "pulled", Digest: img.Digest, DiskSizeMB: img.DiskSizeMB}
	if skipped {
		result.Status = "skipped"
	}
	if err == nil && j.template != "" {
		var made build
		if made, err = r.nameImage(ctx, j.template, p.shape, img); err == nil {
			result.Template, result.TemplateID = j.template, made.TemplateID
		}
	}
	if err != nil {
		result.Status, result.Error = "failed", err.Error()
	}
	return result, err
}

func (p *puller) image(ctx context.Context, r remote, s source, watch func() watcher) (img storedImage, skipped bool, err error) {
	c := conversion{Image: s.name, DiskSizeMB: p.diskMB, Refresh: p.refresh}
	if !p.refresh {
		if stored, err := r.stored(ctx, c); err != nil {
			return img, false, err
		} else if stored != nil {
			return *stored, true, nil
		}
	}
	if s.path != "" {
		archive, err := s.parcel(ctx)
		if err == nil {
			err = r.upload(ctx, archive)
		}
		if err != nil {
			return img, false, err
		}
		c.Upload = archive.hash
	}
	img, err = r.convert(ctx, c, watch())
	return img, false, err
}

func (p *puller) many(cmd *cobra.Command) error {
	ctx := cmd.Context()
	file, data, err := readInput(cmd, p.list)
	if err != nil {
		return err
	}
	jobs, err := parseList(file, data)
	if err != nil {
		return err
	}
	r, err := connect(cmd)
	if err != nil {
		return err
	}
	// A wrong address or key is one error, and not one for each line.
	if _, err := r.images(ctx, jobs[0].name, 0); err != nil {
		r.close()
		return err
	}
	results, counts := p.pullAll(ctx, r, jobs)
	r.sayf("%d pulled, %d skipped as stored already, %d failed", counts["pulled"], counts["skipped"], counts["failed"])
	r.close()
	if ctx.Err() != nil {
		return interrupted(ctx, ctx.Err())
	}
	if err := printPulled(cmd, results, results...); err != nil || counts["failed"] == 0 {
		return err
	}
	return fmt.Errorf("%d of %d images failed: running this again skips those that are stored", counts["failed"], len(jobs))
}

// pullAll returns a result for each job, unless it is interrupted, and how many have each status.
func (p *puller) pullAll(ctx context.Context, r remote, jobs []job) ([]pulled, map[string]int) {
	total := r.countBar("images")
	defer total.remove()
	total.set(0, int64(len(jobs)))
	var (
		workers errgroup.Group
		mu      sync.Mutex
		done    int
	)
	results, counts := make([]pulled, len(jobs)), map[string]int{}
	workers.SetLimit(p.jobs)
	for i := 0; i < len(jobs) && ctx.Err() == nil; i++ {
		workers.Go(func() error {
			j := jobs[i]
			result, err := p.pull(ctx, r, j, func() watcher { return byImage{r.bytesBar(j.name)} })
			if ctx.Err() != nil {
				return ctx.Err()
			}
			mu.Lock()
			defer mu.Unlock()
			results[i] = result
			counts[result.Status]++
			done++
			total.set(int64(done), int64(len(jobs)))
			if err != nil {
				r.sayf("[%d/%d] %s failed: %s: %v", done, len(jobs), j.name, j.at, err)
			} else {
				r.sayf("[%d/%d] %s %s", done, len(jobs), j.name, result.Status)
			}
			return nil
		})
	}
	_ = workers.Wait() // it can only be ctx's error
	return results, counts
}
