package dockerfile

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"agentenv/cli/build/bundle"
	"agentenv/internal/testenv"
)

var must = testenv.Must

func translate(t *testing.T, text string, o Options) (plan *Plan, err error) {
	dir := t.TempDir()
	must(t, os.Mkdir(filepath.Join(dir, "src"), 0o755))
	for _, name := range []string{"a.txt", "b.txt", "my file", "src/c"} {
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(name), 0o644))
	}
	if strings.Contains(text, "owned.tar") {
		must(t, exec.Command("tar", "--owner=7", "-C", dir, "-cf", filepath.Join(dir, "owned.tar"), "src").Run())
	}
	o.Context, err = bundle.Open(dir)
	must(t, err)
	return Translate(t.Context(), "Dockerfile", []byte(text), o)
}

// describe has a line for each stage, step and command.
func describe(plan *Plan) string {
	var out []string
	for _, stage := range plan.Stages {
		out = append(out, stage.Name+" from "+stage.Image)
		for _, s := range stage.Steps {
			line := s.Type + " " + strings.Join(s.Args, "|")
			if s.FromStage != nil {
				line += " stage " + s.FromStage.Name
			} else if s.FromImage != "" {
				line += " image " + s.FromImage
			} else if s.KeepOwner {
				line += " keep"
			}
			out = append(out, line)
		}
	}
	if plan.Start.Script != "" {
		out = append(out, "start "+plan.Start.Script)
	}
	if plan.Ready.Script != "" {
		out = append(out, "ready "+plan.Ready.Script)
	}
	return strings.Join(append(out, plan.Warnings...), "\n")
}

func TestTranslation(t *testing.T) {
	for name, c := range map[string]struct {
		Options
		text, want string
	}{
		"ignored instructions": {text: `
			# syntax=docker/dockerfile:1
			from --platform=$BUILDPLATFORM img
			MAINTAINER someone
			LABEL a=b
			EXPOSE 80/tcp
			VOLUME /data
			STOPSIGNAL SIGINT
			ONBUILD RUN false`, want: `
			stage-0 from img`},
		"forms of RUN": {text: `
			FROM img
			RUN echo 'a b' $HOME \
			# a comment
			&& true
			RUN ["echo", "$HOME", "it's", ""]
			SHELL ["bash", "-o", "pipefail", "-c"]
			RUN --mount=type=cache,target=$HOME/.cache --network=host ls`, want: `
			stage-0 from img
			RUN exec /bin/sh -c 'echo '\''a b'\'' $HOME && true'
			RUN exec echo '$HOME' 'it'\''s' ''
			RUN exec bash -o pipefail -c ls
			Dockerfile:7: there are no cache mounts, so what goes to $HOME/.cache stays in the template`},
		"ENV": {text: `
			FROM img
			ENV A="x y" B='$A' C=\$5 D=a\\b
			ENV A=new OLD=$A
			ENV WORDS one  two
			ENV PATH="/opt/it's:$PATH"_$A
			ENV AGAIN=$PATH E=${UNSET:-"a b"}
			WORKDIR "$A dir"
			WORKDIR $HOME/x
			USER ${A}:staff`, want: `
			stage-0 from img
			ENV A|x y|B|\$A|C|\$5|D|a\b
			ENV A|new|OLD|x y
			ENV WORDS|one  two
			ENV PATH|/opt/it's:${PATH}_${A}
			ENV AGAIN|${PATH}|E|${UNSET:-a b}
			WORKDIR new dir
			WORKDIR ${HOME}/x
			USER new:staff`},
		"another escape": {text: "# escape=`\nFROM img\nENV A=c:\\x `\n B=`$1\\:$PATH", want: `
			stage-0 from img
			ENV A|c:\x|B|\$1\:${PATH}`},
		"ARG": {Options: Options{Args: map[string]string{"TAG": "2", "GIVEN": "$x", "TYPO": "", "https_proxy": "p"}}, text: `
			ARG TAG=1 REPO=img
			ARG IMAGE=$REPO:$TAG HIDDEN=h
			FROM $IMAGE
			ENV BEFORE=$TAG
			ARG TAG TARGETARCH NONE
			ARG GIVEN=default NEXT=$TAG-$TARGETARCH
			COPY ${NONE:-a}.txt /$NEXT`, want: `
			stage-0 from img:2
			ARG https_proxy|p
			ENV BEFORE|${TAG}
			ARG TAG|2
			ARG TARGETARCH|amd64
			ARG GIVEN|\$x
			ARG NEXT|2-amd64
			COPY a.txt|/2-amd64|0:0|
			Dockerfile has no ARG TYPO, so that --build-arg does nothing`},
		"COPY and ADD": {text: `
			FROM img
			ARG U=12 M=750
			COPY a.txt renamed
			COPY a.txt .
			COPY a.txt /new/.
			COPY ["my file", "$HOME/my dir/"]
			COPY --link --chown=$U --chmod=$M *.txt src /app
			COPY --chown=$APP_UID:us --chmod=u+x src /app/
			COPY optional* /app/
			ADD owned.tar /opt
			ADD --chown=me owned.tar /opt
			ADD --unpack=false owned.tar /opt`, want: `
			stage-0 from img
			ARG U|12
			ARG M|750
			COPY a.txt|renamed|0:0|
			COPY a.txt|./|0:0|
			COPY a.txt|/new/|0:0|
			COPY my file|${HOME}/my dir/|0:0|
			COPY .|/app/|12:12|0750
			COPY .|/app/|${APP_UID}:us|
			COPY .|/opt/|| keep
			COPY .|/opt/|me|
			COPY owned.tar|/opt|0:0|`},
		"stages": {text: `
			FROM tool:1 AS tool
			FROM img AS Base
			ARG V=1
			SHELL ["bash", "-c"]
			CMD ["base"]
			FROM --platform=linux/arm64 img AS unused
			ADD http://127.0.0.1/x /
			FROM base AS compile
			RUN make
			FROM base
			COPY --from=compile out/$V /lib/* /usr
			COPY --from=3 --chown=me /x /y
			COPY --from=tool /t /t
			COPY --from=other:2 /o /o
			RUN ls`, want: `
			compile from img
			ARG V|1
			RUN exec bash -c make
			stage-4 from img
			ARG V|1
			COPY /out/1|/usr/|| stage compile
			COPY /lib/*|/usr/|| stage compile
			COPY /x|/y|me| stage compile
			COPY /t|/t|| image tool:1
			COPY /o|/o|| image other:2
			RUN exec bash -c ls
			start exec base`},
		"a target": {Options: Options{Target: "ONE"}, text: `
			FROM img AS one
			FROM one
			COPY missing /`, want: `
			one from img`},
		"ENTRYPOINT with CMD": {text: `
			FROM img
			CMD ["old"]
			CMD ["-p", "a b"]
			ENTRYPOINT ["serve"]
			HEALTHCHECK --interval=1s CMD curl localhost || exit 1`, want: `
			stage-0 from img
			start exec serve -p 'a b'
			ready exec /bin/sh -c 'curl localhost || exit 1'`},
		"ENTRYPOINT drops an inherited CMD": {text: `
			FROM img AS a
			CMD ["old"]
			HEALTHCHECK CMD ["check"]
			FROM a
			ENTRYPOINT serve $PORT`, want: `
			stage-1 from img
			start exec /bin/sh -c 'serve $PORT'
			ready exec check`},
		"commands that are taken back": {text: `
			FROM img
			ENTRYPOINT ["a"]
			CMD b
			HEALTHCHECK CMD c
			ENTRYPOINT [""]
			CMD []
			HEALTHCHECK NONE`, want: `
			stage-0 from img`},
	} {
		t.Run(name, func(t *testing.T) {
			dedent := func(s string) string { return strings.TrimSpace(strings.ReplaceAll(s, "\n\t\t\t", "\n")) }
			plan, err := translate(t, dedent(c.text), c.Options)
			must(t, err)
			if got := describe(plan); got != dedent(c.want) {
				t.Errorf("got\n%s\nwant\n%s", got, dedent(c.want))
			}
		})
	}
}

func TestMistakesNameTheirLine(t *testing.T) {
	for text, want := range map[string]string{
		"":                                   "Dockerfile:1: file with no instructions",
		"ARG A":                              "Dockerfile has no FROM",
		"\nRUN x":                            "Dockerfile:2: RUN comes before any FROM",
		"FROM a\n\nRUM x":                    "Dockerfile:3: unknown instruction: RUM (did you mean RUN?)",
		"FROM a\nRUN":                        "Dockerfile:2: RUN has no command",
		"FROM a\nRUN \\\n x\nCOPY a.txt":     "Dockerfile:4: COPY requires at least two arguments",
		"FROM a\nRUN <<EOF\nx\nEOF ":         "Dockerfile:2: unterminated heredoc: its last line must be",
		"FROM a\nENV A=\"x":                  "Dockerfile:2: failed to process",
		"FROM a\nENV A=${PATH:!x}":           "Dockerfile:2: failed to process",
		"FROM a\nARG A=\nENV B=${A:?needed}": "Dockerfile:3: failed to process \"${A:?needed}\": A: needed",
		"FROM a\nENV A=${B:-'}'}":            "Dockerfile:2: ${B:-'}'} depends on the base image's $B",
		"FROM a\nARG A=\nWORKDIR $A":         "Dockerfile:3: WORKDIR $A is empty",
		"FROM a\n# caf\xe9\nLABEL a=\xe9\nRUN echo caf\xe9": "Dockerfile:4: it is not UTF-8",
		"FROM a\nR\x00U\x00N":                               "Dockerfile:2: it has a NUL byte",
		"FROM Ubuntu:22":                                    "Dockerfile:1: \"Ubuntu:22\" is not an image name",
		"FROM a\nARG B=b\nFROM $B":                          "Dockerfile:3: $B is empty",
		"FROM --platform=linux/arm64 a":                     "Dockerfile:1: --platform=linux/arm64 is not supported",
		"FROM a AS x\nFROM b AS X":                          "Dockerfile:2: there is a stage called x already",
		"FROM a\nCOPY --form=x a b":                         "Dockerfile:2: unknown flag: --form",
		"FROM a\nCOPY missing /":                            "Dockerfile:2: missing is not in the build context",
		"FROM a\nCOPY $SRC /":                               "Dockerfile:2: $SRC depends on the base image",
		"FROM a\nCOPY <<E /x\n$PATH\nE":                     "Dockerfile:2: $PATH depends on the base image",
		"FROM a\nCOPY --chmod=999 a.txt /":                  "Dockerfile:2: --chmod=999 is not an octal mode",
		"FROM a\nARG T=s\nADD https://u:$T@h/x /":           "Dockerfile:3: a source that is a URL is not supported: fetch https://u:$T@h/x with RUN",
		"FROM a\nADD https://127.0.0.1/x /":                 "Dockerfile:2: a source that is a URL is not supported",
		"FROM a\nRUN --mount=type=secret,id=a x":            "Dockerfile:2: RUN --mount=type=secret is not supported",
		"FROM a\nRUN --mount=target=/src x":                 "Dockerfile:2: RUN --mount=type=bind is not supported",
		"FROM a\nRUN --network=none x":                      "Dockerfile:2: RUN --network=none is not supported",
		"FROM a AS x\nCOPY --from=x a b":                    "Dockerfile:2: --from=x is not a stage before this one",
		"FROM a\nCOPY --from=5 a b":                         "Dockerfile:2: --from=5 is not a stage before this one",
		"FROM a\nCOPY --from=$X a b":                        "Dockerfile:2: --from takes no variables",
		"FROM a\nCOPY --from=b --parents a b":               "Dockerfile:2: COPY --from does not support",
		"FROM a AS x\nONBUILD RUN y\nFROM x":                "Dockerfile:2: ONBUILD is not supported",
		"FROM a\nCOPY missing /\nFROM b\nCOPY --from=0 a b": "Dockerfile:2: missing is not",
	} {
		if _, err := translate(t, text, Options{}); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%q gave %v, and not %s", text, err, want)
		}
	}
	_, err := translate(t, "FROM a AS x", Options{Target: "y"})
	if want := "Dockerfile has no stage called y: its named stages are [x]"; err == nil || err.Error() != want {
		t.Errorf("a wrong target gave %v", err)
	}
}

// A real shell runs the scripts, since their quoting is what can go wrong.
func TestHeredocsRun(t *testing.T) {
	for text, want := range map[string]string{
		"RUN <<EOF\nx='a b'\necho \"$x\"\nEOF":                      "a b\n",
		"RUN <<-EOF\n\techo 'one\n\ttwo'\n\tEOF":                    "one\ntwo\n",
		"RUN <<EOF\n#!/bin/cat\n'$x' %s \\n\nEOF":                   "#!/bin/cat\n'$x' %s \\n\n",
		"RUN <<EOF\n#!/bin/sh\nexit 3\nEOF":                         "exit status 3",
		"RUN x=1; cat <<A && cat <<'B'\n$x\nA\n$x\nB":               "1\n$x\n",
		"SHELL [\"/bin/sh\", \"-ec\"]\nRUN <<EOF\nfalse\ntrue\nEOF": "exit status 1",
	} {
		plan, err := translate(t, "FROM a\n"+text, Options{})
		must(t, err)
		cmd := exec.Command("bash", "-c", plan.Stages[0].Steps[0].Args[0])
		out, err := cmd.CombinedOutput()
		if err != nil {
			out = append(out, err.Error()...)
		}
		if left, _ := filepath.Glob(fmt.Sprint("/tmp/.heredoc.", cmd.Process.Pid)); string(out) != want || len(left) > 0 {
			t.Errorf("%q gave %q and left %v, want %q", text, out, left, want)
		}
	}
}

func TestCopiedHeredocsExpandUnlessQuoted(t *testing.T) {
	hash := func(text string) string {
		plan, err := translate(t, "FROM a\nARG V=1\n"+text, Options{})
		must(t, err)
		return plan.Stages[0].Steps[1].Files.Hash
	}
	expanded := hash("COPY <<E /x\n\"$V\" '$V' \\$V $1\nE")
	if expanded != hash("COPY <<'E' /x\n\"1\" '1' $V \nE") || expanded == hash("COPY <<'E' /x\n\"$V\" '$V' \\$V $1\nE") {
		t.Error("a heredoc was not expanded as Docker would")
	}
}

func TestFilesAsTheyAreSaved(t *testing.T) {
	const text = "# escape=\\\nFROM a\nENV A=b \\\n  C=d\nRUN <<EOF\n#!/bin/sh\nls\nEOF\nCOPY <<EOF /x\nline\nEOF\nCMD [\"x\"]\n"
	summary := func(text string) []any {
		plan, err := translate(t, text, Options{})
		must(t, err)
		return []any{describe(plan), plan.Stages[0].Steps[2].Files.Hash, plan.Start.Line}
	}
	crlf := strings.ReplaceAll(text, "\n", "\r\n")
	utf16 := "\xff\xfe" + strings.Join(strings.Split(crlf, ""), "\x00") + "\x00"
	for _, saved := range []string{crlf, "\ufeff" + text, "\ufeff" + crlf, utf16, strings.ReplaceAll(text, "\n", "\r"), strings.TrimSpace(text)} {
		if got, want := summary(saved), summary(text); !reflect.DeepEqual(got, want) {
			t.Errorf("%q gave %v, want %v", saved, got, want)
		}
	}
}
