package api

import (
	"fmt"
	"strings"
)

// The kernel starts no program with a longer variable, or with much more in all.
const (
	MaxEnvVarBytes = 128<<10 - 2
	MaxEnvBytes    = 512 << 10
)

// ShownName is a variable's name for an error. One that was written NAME=VALUE loses its value.
func ShownName(name string) string {
	if before, _, found := strings.Cut(name, "="); found {
		return before + "=…"
	}
	return name
}

// CheckEnv refuses variables that no process could be given. Its error reads on from their name.
func CheckEnv(env map[string]string) error {
	size := 0
	for name, value := range env {
		switch size += len(name) + len(value); {
		case name == "" || strings.ContainsAny(name, "=\x00"):
			return fmt.Errorf("has the name %.100q; a name cannot be empty or hold = or NUL", ShownName(name))
		case strings.ContainsRune(value, 0):
			return fmt.Errorf("has a NUL in %.100q", name)
		case len(name)+len(value) > MaxEnvVarBytes:
			return fmt.Errorf("has over %d bytes in %.100q", MaxEnvVarBytes, name)
		case size > MaxEnvBytes:
			return fmt.Errorf("is over %d bytes in all", MaxEnvBytes)
		}
	}
	return nil
}
