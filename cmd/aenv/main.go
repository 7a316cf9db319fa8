// Command aenv is the server and its tools. All that it does is in package cli, where tests can reach it.
package main

import (
	"os"

	"agentenv/cli"
)

func main() { os.Exit(cli.Main()) }
