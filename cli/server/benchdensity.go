package server

import "github.com/spf13/cobra"

func benchDensityCommand(*settings) *cobra.Command {
	return &cobra.Command{Use: "density", Hidden: true}
}
