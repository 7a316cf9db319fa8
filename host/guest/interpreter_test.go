package guest

import (
	"os"
	"testing"

	"agentenv/host/internal/files"
)

func TestInterpreterIsOptional(t *testing.T) {
	m, envd := sampleDir(t)
	if a := must(Build(t.Context(), m.dir, envd, Extras{}, nil)); a.Interpreter != "" || a.InterpreterID != "" {
		t.Errorf("unasked, Build gave %+v", a)
	}

	m.Interpreter = part{fingerprint("i"), interpreterRecipe()}
	image := put(t, m.interpreterPath(), "content")
	commit(t, m)
	for _, a := range []Assets{must(Load(m.dir, envd)), must(Build(t.Context(), m.dir, envd, Extras{Interpreter: true}, nil))} {
		if a.Interpreter != image || a.InterpreterID != m.Interpreter.ID || !files.Exists(image) {
			t.Errorf("with the image there, got %+v", a)
		}
	}

	m.Interpreter.Recipe = "older"
	commit(t, m)
	if a := must(Load(m.dir, envd)); a.Interpreter != "" || a.InterpreterID != "" {
		t.Errorf("a stale image gave %+v", a)
	}
	check(t, os.Remove(image))
	if a := must(Build(t.Context(), m.dir, envd, Extras{}, nil)); a.Interpreter != "" {
		t.Errorf("a deleted image gave %+v", a)
	}
}

func TestBuiltInterpreter(t *testing.T) {
	a := builtAssets(t)
	if a.Interpreter == "" {
		t.Skip("make test-full builds the image")
	}
	expect(t, a.Interpreter, map[string]string{
		"cat /etc/passwd":            `(?m)^user:x:1000:`,
		"cat /etc/hostname":          `^$`,
		"ls /root/.cache/matplotlib": `fontlist`,
		"stat /usr/bin/g++":          `^$`,
	})
	const name = "aenv_interpreter/__init__.py"
	if got := debugfs(t, a.Interpreter, "cat /usr/lib/python3/dist-packages/"+name); got != string(must(interpreterSource.ReadFile(name))) {
		t.Errorf("%s holds %q", name, got)
	}
}
