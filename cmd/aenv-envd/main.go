// Command aenv-envd is a guest's init and daemon. It runs as /init in the
// initramfs, so it must be built static. Under the name sudo it stands in for that.
//
// A guest's CPUs never change, so the runtime is told not to look for that.
//
//go:debug containermaxprocs=0
//go:debug updatemaxprocs=0
package main

import (
	"fmt"
	"log"
	"os"
	"path/filepath"

	"agentenv/envd"
	"agentenv/envd/api"
	"agentenv/envd/boot"
	"agentenv/envd/process"
	"agentenv/envd/standin"
)

func main() {
	log.SetFlags(0)
	if os.Getpid() != 1 && filepath.Base(os.Args[0]) == "sudo" {
		log.SetPrefix("sudo: ")
		if err := standin.Sudo(os.Args[1:]); err != nil {
			log.Fatal(err)
		}
		return
	}
	log.SetPrefix("envd: ")
	log.Fatal(run())
}

func run() error {
	boot.QuietCollector()
	machine, err := boot.Start()
	if err != nil {
		return err
	}
	enclosure, err := process.OpenEnclosure(boot.CommandsCgroup)
	if err != nil {
		return err
	}
	server, err := envd.Listen(envd.Config{
		Machine:   machine,
		Listen:    fmt.Sprintf(":%d", api.Port),
		Host:      api.GatewayAddr,
		Root:      "/",
		ToolsPath: boot.ToolsPath(),
		Enclosure: enclosure,
	})
	if err != nil {
		return err
	}
	log.Print("ready")
	return server.Serve()
}
