package dockerfile

import (
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/moby/buildkit/frontend/dockerfile/shell"
)

// Whatever the image's variables are, the server must make of a word what Docker would.
func TestTheServerExpandsWordsAsDockerWould(t *testing.T) {
	pieces := []string{`$A`, `${A}`, `$E`, `$U`, `${U:-`, `${A:+`, `${E-`, `${A%.*}`, `${A##*/}`, `${A/b/c}`, `${A//\//-}`,
		`}`, `}`, `"`, `"`, `'`, `\`, "`", `$`, `$1`, `x`, `é`, ` `, `/`}
	env := shell.EnvsFromSlice([]string{`A=a/b.$c"\`, "E="})
	server := shell.NewLex('\\')
	server.SkipProcessQuotes = true
	plainBackslashes := strings.NewReplacer(`\$`, `\$`, `\`, `\\`)
	random, compared := rand.New(rand.NewPCG(1, 2)), 0
	for range 20000 {
		var text strings.Builder
		for range 1 + random.IntN(7) {
			text.WriteString(pieces[random.IntN(len(pieces))])
		}
		escape := []rune{'\\', '\\', '`'}[random.IntN(3)]
		want, _, err := shell.NewLex(escape).ProcessWord(text.String(), env)
		if err != nil {
			continue
		}
		w, err := newScope(escape, false).expand(text.String())
		if err != nil && strings.Contains(err.Error(), "such a word cannot have") {
			continue
		}
		must(t, err)
		compared++
		if got, _, err := server.ProcessWord(plainBackslashes.Replace(w.forServer()), env); got != want || err != nil {
			t.Fatalf("with the escape %c, %s was sent as %s, which is %q, %v, and not %q", escape, &text, w.forServer(), got, err, want)
		}
	}
	if compared < 5000 {
		t.Errorf("only %d words were valid", compared)
	}
}
