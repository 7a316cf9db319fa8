package build

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"time"

	"github.com/spf13/cobra"

	"agentenv/cli/internal/session"
	"agentenv/image"
)

func imageCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "image",
		Aliases: []string{"images"},
		Short:   "List and remove converted images",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(&cobra.Command{
		Use:               "ls [IMAGE]",
		Aliases:           []string{"list"},
		Short:             "List images: stored, being converted, or lately failed",
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: completeImages,
		RunE:              listImages,
	}, &cobra.Command{
		Use:               "rm IMAGE...",
		Aliases:           []string{"delete"},
		Short:             "Remove images; templates and sandboxes that were made from them go on working",
		Args:              cobra.MinimumNArgs(1),
		ValidArgsFunction: completeImages,
		RunE:              removeImages,
	})
	return cmd
}

func fetchImages(cmd *cobra.Command, name string) ([]storedImage, error) {
	client, err := session.Client(cmd)
	if err != nil {
		return nil, err
	}
	return remote{Client: client}.images(cmd.Context(), name, 0)
}

func listImages(cmd *cobra.Command, args []string) error {
	list, err := fetchImages(cmd, append(args, "")[0])
	if err != nil {
		return err
	}
	var rows [][]string
	for _, img := range list {
		status := img.Status
		if img.Error != "" {
			status += ": " + img.Error
		}
		_, total := img.progress()
		rows = append(rows, []string{img.Image, short(img.Digest), session.Size(total), session.Size(int64(img.DiskSizeMB) << 20),
			img.CreatedAt.Local().Format(time.DateTime), status})
	}
	return session.Print(cmd, list, []string{"IMAGE", "DIGEST", "SIZE", "DISK", "CONVERTED", "STATUS"}, rows)
}

func removeImages(cmd *cobra.Command, names []string) error {
	for _, name := range names {
		if _, err := image.Canonical(name); err != nil {
			return err
		}
	}
	client, err := session.Client(cmd)
	if err != nil {
		return err
	}
	var failures []error
	for _, name := range names {
		err := client.Call(cmd.Context(), http.MethodDelete, "/images?image="+url.QueryEscape(name), nil, nil)
		if isNotFound(err) {
			err = fmt.Errorf("the server has no image %s", name)
		}
		failures = append(failures, err)
	}
	return errors.Join(failures...)
}

func completeImages(cmd *cobra.Command, _ []string, _ string) (names []string, _ cobra.ShellCompDirective) {
	list, _ := fetchImages(cmd, "") // with no server, there is nothing to offer
	for _, img := range list {
		names = append(names, img.Image)
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}
