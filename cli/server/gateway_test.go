package server

import (
	"io"
	"os"
	"strings"
	"testing"

	"github.com/spf13/pflag"
)

func TestAGatewayNamesItsMistakes(t *testing.T) {
	for args, want := range map[string]string{
		"":                          "set etcd and cluster-secret-file",
		"--domain http://a.example": "no scheme",
		"--tls-cert c --tls-key k":  "needs domain",
		"--stop-timeout -1s":        "stop-timeout must",
		"--max-connections -1":      "max-connections must",
	} {
		cmd := gatewayCommand()
		cmd.SetArgs(append([]string{}, strings.Fields(args)...))
		cmd.SetOut(io.Discard)
		cmd.SetErr(io.Discard)
		if err := cmd.ExecuteContext(t.Context()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives %v, want %q", args, err, want)
		}
	}
}

func TestAGatewaysSettingsAreDocumented(t *testing.T) {
	page, err := os.ReadFile("../../docs/configuration.md")
	must(t, err)
	gatewayCommand().Flags().VisitAll(func(f *pflag.Flag) {
		if !strings.Contains(string(page), "| `"+f.Name+"` |") {
			t.Errorf("%s is not in a table", f.Name)
		}
	})
}
