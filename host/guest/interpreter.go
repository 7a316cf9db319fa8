package guest

import (
	"context"
	"embed"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"agentenv/host/internal/files"
	"agentenv/host/internal/run"
)

// Shell commands that make the code interpreter's template from its image. They
// may run as root or as user.
const (
	// InterpreterStart returns at once, and leaves one server, which runs as root
	// and starts again if it dies.
	InterpreterStart = `sudo sh -c 'cd / && LANG=C.UTF-8 setsid --fork flock --nonblock --close /run/code-interpreter.lock` +
		` sh -c "while :; do /usr/bin/python3 -P -m aenv_interpreter; sleep 1; done"` +
		` </dev/null >>/var/log/code-interpreter.log 2>&1'`
	// InterpreterReady exits with 0 once the server answers and its first kernel is warm.
	InterpreterReady = `curl --fail --silent --noproxy '*' --output /dev/null http://127.0.0.1:49999/health`
)

// interpreterPackages go on top of basePackages.
var interpreterPackages = []string{
	"python3-ipykernel", "python3-jupyter-client", "python3-tornado",
	"python3-numpy", "python3-pandas", "python3-matplotlib", "python3-pil",
	"python3-bs4", "python3-jinja2", "python3-openpyxl", "python3-requests", "python3-sympy",
	"python3-munkres", // or matplotlib brings SciPy, and SciPy a C++ compiler and Boost
}

//go:embed aenv_interpreter/*.py
var interpreterSource embed.FS

var interpreterStep = step{"code interpreter image", (*manifest).hasInterpreter, (*builder).makeInterpreter}

func interpreterRecipe() string {
	values := []any{baseRecipe(), interpreterPackages}
	names, _ := fs.Glob(interpreterSource, "*/*") // fails only for a bad pattern
	for _, name := range names {
		text, _ := interpreterSource.ReadFile(name) // it is in the binary
		values = append(values, name, string(text))
	}
	return fingerprint(values...)
}

func (m *manifest) interpreterPath() string {
	return filepath.Join(m.dir, interpreterName(m.Interpreter.ID))
}

func (m *manifest) hasInterpreter() bool {
	return m.Interpreter.Recipe == interpreterRecipe() && files.Exists(m.interpreterPath())
}

func (b *builder) makeInterpreter(ctx context.Context, work string) error {
	root := filepath.Join(work, "root")
	if err := b.bootstrap(ctx, root, slices.Concat(basePackages, interpreterPackages)); err != nil {
		return err
	}
	if err := installServer(ctx, root); err != nil {
		return err
	}
	id, err := b.finishRoot(ctx, root, interpreterName)
	b.manifest.Interpreter = part{ID: id, Recipe: interpreterRecipe()}
	return err
}

// installServer also fills matplotlib's font cache, which is slow to make in a guest.
func installServer(ctx context.Context, root string) error {
	if err := os.CopyFS(filepath.Join(root, "usr/lib/python3/dist-packages"), interpreterSource); err != nil {
		return err
	}
	cmd := run.Cmd{Contain: true, Env: []string{"HOME=/root"}}
	return cmd.Run(ctx, "chroot", root, "python3", "-c", "import matplotlib.font_manager")
}
