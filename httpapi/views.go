package httpapi

import (
	"cmp"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/sandbox"
	"agentenv/template"
)

type identityView struct {
	SandboxID   string `json:"sandboxID"`
	TemplateID  string `json:"templateID"`
	Alias       string `json:"alias,omitempty"`
	ClientID    string `json:"clientID"`
	EnvdVersion string `json:"envdVersion"`
	CPUCount    int    `json:"cpuCount"`
	MemoryMB    int    `json:"memoryMB"`
}

// accessView always has a domain: without one, the SDKs fall back on E2B's own hosts.
type accessView struct {
	Domain       string `json:"domain"`
	AccessToken  string `json:"envdAccessToken"`
	TrafficToken string `json:"trafficAccessToken"`
}

type sandboxView struct {
	identityView
	accessView
}

type listedView struct {
	identityView
	State      sandbox.State     `json:"state"`
	StartedAt  time.Time         `json:"startedAt"`
	EndAt      time.Time         `json:"endAt"`
	DiskSizeMB int               `json:"diskSizeMB"`
	Metadata   map[string]string `json:"metadata,omitempty"`
	Durable    bool              `json:"durable"`
	// The Python SDK needs these two present, even as null.
	PausedRetentionSeconds *int64     `json:"pausedRetentionSeconds"`
	ExpiresAt              *time.Time `json:"expiresAt"`
}

type detailView struct {
	listedView
	accessView
	AllowInternetAccess bool   `json:"allowInternetAccess"`
	PauseMode           string `json:"pauseMode,omitempty"`
	Network             struct {
		egressView
		AllowPublicTraffic   bool     `json:"allowPublicTraffic"`
		ExposeLocalhostPorts bool     `json:"exposeLocalhostPorts"`
		MaskRequestHost      string   `json:"maskRequestHost,omitempty"`
		HTTPSPorts           []uint16 `json:"httpsPorts,omitempty"`
	} `json:"network"`
	Lifecycle struct {
		OnTimeout  string `json:"onTimeout"`
		AutoResume bool   `json:"autoResume"`
	} `json:"lifecycle"`
}

func (s *server) identityView(i sandbox.Info) identityView {
	return identityView{i.ID, i.TemplateID, i.Alias, s.Node, i.Envd, i.CPUs, i.MemoryMB}
}

func (s *server) accessView(c *fasthttp.RequestCtx, i sandbox.Info) accessView {
	domain, _ := c.UserValue(domainKey{}).(string)
	return accessView{cmp.Or(domain, s.Domain), i.AccessToken, i.TrafficToken}
}

func (s *server) sandboxView(c *fasthttp.RequestCtx, i sandbox.Info) sandboxView {
	return sandboxView{s.identityView(i), s.accessView(c, i)}
}

func (s *server) listedView(i sandbox.Info) listedView {
	v := listedView{
		identityView: s.identityView(i),
		State:        i.State, StartedAt: i.StartedAt, EndAt: i.EndAt,
		DiskSizeMB: i.DiskMB, Metadata: i.Metadata, Durable: i.Durable,
	}
	if i.Retention > 0 {
		v.PausedRetentionSeconds = new(int64(i.Retention / time.Second))
	}
	if at, ok := i.DeletedAt(); ok {
		v.ExpiresAt = &at
	}
	return v
}

func (s *server) detailView(c *fasthttp.RequestCtx, i sandbox.Info) detailView {
	v := detailView{listedView: s.listedView(i), accessView: s.accessView(c, i), AllowInternetAccess: !i.Egress.NoInternet}
	v.Network.egressView = viewEgress(i.Egress)
	v.Network.AllowPublicTraffic, v.Network.ExposeLocalhostPorts = !i.Private, !i.HideLoopback
	v.Network.MaskRequestHost, v.Network.HTTPSPorts = i.MaskHost, i.HTTPSPorts
	v.Lifecycle.OnTimeout, v.Lifecycle.AutoResume = "kill", i.AutoResume
	if i.AutoPause {
		v.Lifecycle.OnTimeout = "pause"
	}
	if i.State == sandbox.Paused {
		v.PauseMode = map[bool]string{false: "full", true: "filesystem"}[i.DiskOnly]
	}
	return v
}

type snapshotView struct {
	SnapshotID string   `json:"snapshotID"`
	Names      []string `json:"names"`
	Durable    bool     `json:"durable"`
}

func viewSnapshot(e template.Entry) snapshotView {
	v := snapshotView{SnapshotID: e.Ref(), Names: []string{}, Durable: e.Durable}
	if e.Name != "" {
		v.Names = append(v.Names, template.Namespace+"/"+e.Name)
	}
	return v
}
