package text

import "testing"

func TestCutsFallBetweenCharacters(t *testing.T) {
	for i, c := range [][2]string{
		{Shorten("ééé", 3), "ééé"}, {Shorten("éééé", 3), "éé…"},
		{Clip("éé", 4), "éé"}, {Clip("éé", 3), "é…"},
	} {
		if c[0] != c[1] {
			t.Errorf("case %d gives %q, want %q", i, c[0], c[1])
		}
	}
}
