package cli

import "agentenv/cli/server"

var serverCommands = server.Commands
