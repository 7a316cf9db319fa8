//go:build !(linux && amd64)

package cli

import "github.com/spf13/cobra"

func serverCommands() []*cobra.Command { return nil }
