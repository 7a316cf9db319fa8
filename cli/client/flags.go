package client

import (
	"errors"
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"
)

// defaultLifetime is that of a sandbox that is started, resumed or forked, as in the SDKs.
const defaultLifetime seconds = 300

// seconds is a time typed as 90 or as 1h30m.
type seconds int

func (s *seconds) String() string { return strconv.Itoa(int(*s)) }
func (s *seconds) Type() string   { return "time" }

func (s *seconds) Set(text string) error {
	d, err := time.ParseDuration(text)
	if err != nil && strings.Trim(text, "0123456789") == "" {
		d, err = time.ParseDuration(text + "s")
	}
	if err != nil || d < 0 {
		return errors.New("a time is a number of seconds, or like 10m or 1h30m")
	}
	*s = seconds(math.Ceil(d.Seconds()))
	return nil
}

func lifetimeFlag(cmd *cobra.Command) *seconds {
	lifetime := defaultLifetime
	cmd.Flags().Var(&lifetime, "timeout", "`time` from now until it expires: seconds, or like 10m")
	return &lifetime
}

// pairs collects a repeated KEY=VALUE flag. Unlike pflag's own, it gives commas and quotes no meaning.
type pairs map[string]string

func (p pairs) String() string { return "" }
func (p pairs) Type() string   { return "KEY=VALUE" }

func (p pairs) Set(text string) error {
	key, value, ok := strings.Cut(text, "=")
	if !ok || key == "" {
		return errors.New("it must be KEY=VALUE")
	}
	p[key] = value
	return checkText(text)
}

// variables are pairs in which a bare name takes its value from this process.
type variables struct{ pairs }

func (v variables) Set(text string) error {
	if strings.Contains(text, "=") {
		return v.pairs.Set(text)
	}
	value, ok := os.LookupEnv(text)
	if !ok {
		return errors.New("it must be KEY=VALUE, or the name of a variable that is set here")
	}
	return v.pairs.Set(text + "=" + value)
}

func envFlag(cmd *cobra.Command) pairs {
	env := pairs{}
	cmd.Flags().VarP(variables{env}, "env", "e", "set a variable, or with KEY alone pass this shell's on (repeatable)")
	return env
}

// checkText refuses what JSON would change in silence.
func checkText(words ...string) error {
	for _, word := range words {
		if !utf8.ValidString(word) {
			return fmt.Errorf("%.100q is not UTF-8, which is all that the protocol carries", word)
		}
	}
	return nil
}
