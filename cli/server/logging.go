package server

import (
	"errors"
	"io"
	"log/slog"
	"os"

	"github.com/spf13/pflag"
)

// logSettings are those of every process that has a log.
type logSettings struct {
	level  slog.Level
	format logFormat
}

type logFormat string

const textLog, jsonLog logFormat = "text", "json"

func (f *logFormat) String() string { return string(*f) }
func (f *logFormat) Type() string   { return "format" }

func (f *logFormat) Set(value string) error {
	if *f = logFormat(value); *f != textLog && *f != jsonLog {
		return errors.New("it must be text or json")
	}
	return nil
}

func (l *logSettings) define(f *pflag.FlagSet) {
	l.format = textLog
	f.TextVar(&l.level, "log-level", slog.LevelInfo, "least `level` to log: debug, info, warn or error")
	f.Var(&l.format, "log-format", "`form` of the log's lines: text or json")
}

// flags give a child process the same settings.
func (l *logSettings) flags() []string {
	return []string{"--log-level=" + l.level.String(), "--log-format=" + l.format.String()}
}

func (l *logSettings) handler(w io.Writer) slog.Handler {
	options := &slog.HandlerOptions{Level: l.level}
	if l.format == jsonLog {
		return slog.NewJSONHandler(w, options)
	}
	return slog.NewTextHandler(w, options)
}

func (l *logSettings) apply() { slog.SetDefault(slog.New(l.handler(os.Stderr))) }
