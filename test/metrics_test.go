package test

import (
	"encoding/json"
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// metric is as the source defines it.
type metric struct {
	labels    []string // sorted
	histogram bool
}

var metricName = regexp.MustCompile(`\baenv_\w+`)

func literal(n ast.Node) string {
	if lit, ok := n.(*ast.BasicLit); ok && lit.Kind == token.STRING {
		text, _ := strconv.Unquote(lit.Value) // the parser vouches for it
		return text
	}
	return ""
}

// definedMetrics reads the source, since a running process shows only the series that it has used.
func definedMetrics(t *testing.T) map[string]metric {
	metrics := map[string]metric{}
	for path, text := range files(t, ".go") {
		if strings.HasSuffix(path, "_test.go") || !strings.Contains(text, "client_golang/prometheus") {
			continue
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, text, parser.SkipObjectResolution)
		must(t, err)
		helpers := map[string]ast.Node{} // the file's closures, which may define a metric from its name
		ast.PreorderStack(file, nil, func(n ast.Node, outer []ast.Node) bool {
			if assign, ok := n.(*ast.AssignStmt); ok {
				if name, ok := assign.Lhs[0].(*ast.Ident); ok {
					helpers[name.Name] = assign.Rhs[0]
				}
			}
			if name := literal(n); name != "" && metricName.FindString(name) == name {
				metrics[name] = describe(outer, helpers)
			}
			return true
		})
	}
	return metrics
}

// describe reads the innermost call around a metric's name.
func describe(outer []ast.Node, helpers map[string]ast.Node) (m metric) {
	for _, n := range slices.Backward(outer) {
		call, ok := n.(*ast.CallExpr)
		if !ok {
			continue
		}
		if name, ok := call.Fun.(*ast.Ident); ok && helpers[name.Name] != nil {
			n = helpers[name.Name]
		}
		for part := range ast.Preorder(n) {
			if composite, ok := part.(*ast.CompositeLit); ok {
				m.read(composite)
			}
		}
		break
	}
	slices.Sort(m.labels)
	return m
}

// read takes labels from a []string or a prometheus.Labels.
func (m *metric) read(composite *ast.CompositeLit) {
	if kind, ok := composite.Type.(*ast.SelectorExpr); ok && kind.Sel.Name == "HistogramOpts" {
		m.histogram = true
	}
	for _, element := range composite.Elts {
		if pair, ok := element.(*ast.KeyValueExpr); ok {
			element = pair.Key
		}
		if label := literal(element); label != "" {
			m.labels = append(m.labels, label)
		}
	}
}

func TestTheManualHasEveryMetricAndNoOther(t *testing.T) {
	page, err := os.ReadFile("../docs/observing.md")
	must(t, err)
	metrics, listed := definedMetrics(t), map[string]bool{}
	for line := range strings.Lines(string(page)) {
		if !strings.HasPrefix(line, "| `aenv_") {
			continue
		}
		for _, match := range regexp.MustCompile("`(aenv_\\w+)(?:{(.*?)})?`").FindAllStringSubmatch(strings.Split(line, "|")[1], -1) {
			name, labels := match[1], slices.Sorted(strings.FieldsSeq(strings.ReplaceAll(match[2], ",", " ")))
			listed[name] = true
			if m, ok := metrics[name]; !ok {
				t.Errorf("docs/observing.md has %s, which nothing defines", name)
			} else if !slices.Equal(m.labels, labels) {
				t.Errorf("docs/observing.md gives %s the labels %v, and it has %v", name, labels, m.labels)
			}
		}
	}
	for name := range metrics {
		if !listed[name] {
			t.Errorf("docs/observing.md lacks %s", name)
		}
	}
}

var (
	// labelUse finds the labels in a matcher, a grouping, a variable's query and a legend.
	labelUse     = regexp.MustCompile(`(\w+)[=!]~?=?"|by \(([\w, ]+)\)|, (\w+)\)$|{{(\w+)}}`)
	histogramUse = regexp.MustCompile(`^(\w+)_(bucket|sum|count)$`)
)

// checkQuery gives the first thing that a query or its legend names and Prometheus would not have.
func checkQuery(metrics map[string]metric, query, legend string) (unknown string) {
	names := metricName.FindAllString(query, -1)
	if len(names) == 0 {
		return "any metric"
	}
	for _, name := range names {
		m, known := metrics[name]
		labels := []string{"instance", "job"}
		if part := histogramUse.FindStringSubmatch(name); part != nil && metrics[part[1]].histogram {
			if m = metrics[part[1]]; part[2] == "bucket" {
				labels = append(labels, "le")
			}
		} else if !known || m.histogram {
			return name
		}
		for _, use := range labelUse.FindAllStringSubmatch(query+legend, -1) {
			for label := range strings.SplitSeq(strings.Join(use[1:], ""), ", ") {
				if !slices.Contains(labels, label) && !slices.Contains(m.labels, label) {
					return label
				}
			}
		}
	}
	return ""
}

func TestTheDashboardAsksForWhatExists(t *testing.T) {
	metrics := definedMetrics(t)
	for query, want := range map[string]string{
		`aenv_sandboxs`:                                 "aenv_sandboxs",
		`aenv_request_seconds`:                          "aenv_request_seconds",
		`aenv_sandboxes_count`:                          "aenv_sandboxes_count",
		`aenv_sandboxes{status="lost"}`:                 "status",
		`sum by (route, le) (aenv_request_seconds_sum)`: "le",
		`label_values(aenv_sandboxes, node)`:            "node",
	} {
		if got := checkQuery(metrics, query, ""); got != want {
			t.Fatalf("in %s the check finds %q", query, got)
		}
	}

	data, err := os.ReadFile("../deploy/grafana/aenv.json")
	must(t, err)
	var dashboard struct {
		Templating struct {
			List []struct{ Type, Query string }
		}
		Panels []struct {
			Type, Title string
			Targets     []struct{ Expr, LegendFormat string }
		}
	}
	must(t, json.Unmarshal(data, &dashboard))
	for _, variable := range dashboard.Templating.List {
		if unknown := checkQuery(metrics, variable.Query, ""); variable.Type == "query" && unknown != "" {
			t.Errorf("%s lacks %s", variable.Query, unknown)
		}
	}
	if len(dashboard.Panels) == 0 {
		t.Error("there is no panel")
	}
	for _, panel := range dashboard.Panels {
		if (panel.Type == "row") != (len(panel.Targets) == 0) {
			t.Errorf("%q is a %s with %d queries", panel.Title, panel.Type, len(panel.Targets))
		}
		for _, target := range panel.Targets {
			if unknown := checkQuery(metrics, target.Expr, target.LegendFormat); unknown != "" {
				t.Errorf("%q asks for %s, which does not exist, in %s", panel.Title, unknown, target.Expr)
			}
		}
	}
}
