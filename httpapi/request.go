package httpapi

import (
	"bytes"
	"encoding/json"
	"errors"
	"maps"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/valyala/fasthttp"

	"agentenv/envd/api"
	"agentenv/sandbox"
	"agentenv/template"
	"agentenv/vmm"
)

const (
	maxForks    = 100
	maxMetadata = 64 << 10
)

// decode parses the body into request. No body is the same as an empty object.
func decode(c *fasthttp.RequestCtx, request any) error {
	body := bytes.TrimSpace(bytes.TrimPrefix(c.PostBody(), []byte("\ufeff")))
	if len(body) == 0 {
		return nil
	}
	if !utf8.Valid(body) {
		return invalid("the body is not UTF-8")
	}
	err := json.Unmarshal(body, request)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		field := wrong.Field[strings.LastIndexByte(wrong.Field, '.')+1:]
		if field == "" {
			field = "the body"
		}
		return invalid("%s has %s where %s belongs", field, wrong.Value, jsonKind(wrong.Type))
	}
	if err != nil && !errors.As(err, new(*apiError)) {
		return invalid("the body is not JSON: %v", err)
	}
	return err
}

func jsonKind(t reflect.Type) string {
	switch t.Kind() {
	case reflect.String:
		return "a string"
	case reflect.Bool:
		return "true or false"
	case reflect.Int, reflect.Int64:
		return "a whole number"
	case reflect.Slice:
		return "an array"
	default:
		return "an object"
	}
}

// seconds reads a field that is a duration.
func seconds(field string, value *int64, otherwise time.Duration) (time.Duration, error) {
	if value == nil {
		return otherwise, nil
	}
	if *value < 0 || *value > math.MaxInt32 {
		return 0, invalid("%s must be from 0 to %d seconds, not %d", field, math.MaxInt32, *value)
	}
	return time.Duration(*value) * time.Second, nil
}

// or is an optional field's value.
func or[T any](value *T, otherwise T) T {
	if value == nil {
		return otherwise
	}
	return *value
}

// isEmpty reports whether a JSON value asks for nothing.
func isEmpty(value any) bool {
	switch v := value.(type) {
	case map[string]any:
		for _, member := range v {
			if !isEmpty(member) {
				return false
			}
		}
		return true
	case []any:
		return len(v) == 0
	default:
		return v == nil || v == ""
	}
}

// shapeRequest is the part of a request that may ask for a size of machine.
type shapeRequest struct {
	CPUCount *int `json:"cpuCount"`
	MemoryMB *int `json:"memoryMB"`
}

// over is usual, but for what the request chooses.
func (r shapeRequest) over(usual vmm.Shape) vmm.Shape {
	return vmm.Shape{CPUs: or(r.CPUCount, usual.CPUs), MemoryMB: or(r.MemoryMB, usual.MemoryMB)}
}

func (r shapeRequest) check(maxMemoryMB int) error {
	if cpus := or(r.CPUCount, 1); cpus < 1 || cpus > vmm.MaxCPUs {
		return invalid("cpuCount must be from 1 to %d, not %d", vmm.MaxCPUs, cpus)
	}
	if r.MemoryMB != nil && (*r.MemoryMB < vmm.MinMemoryMB || *r.MemoryMB > maxMemoryMB) {
		return invalid("memoryMB must be from %d to %d, which is all that the host has, not %d", vmm.MinMemoryMB, maxMemoryMB, *r.MemoryMB)
	}
	return nil
}

// memoryRequest is the part of a request that may ask to keep only the disk.
type memoryRequest struct {
	Memory *bool `json:"memory"`
}

func (r memoryRequest) part() sandbox.Part { return sandbox.Part(!or(r.Memory, true)) }

type newSandbox struct {
	shapeRequest
	TemplateID      string            `json:"templateID"`
	Image           string            `json:"image"`
	DiskSizeMB      *int              `json:"diskSizeMB"`
	Timeout         *int64            `json:"timeout"`
	Metadata        map[string]string `json:"metadata"`
	EnvVars         map[string]string `json:"envVars"`
	AutoPause       *bool             `json:"autoPause"`
	AutoPauseMemory *bool             `json:"autoPauseMemory"`
	AutoResume      struct {
		Enabled bool `json:"enabled"`
	} `json:"autoResume"`
	AllowInternetAccess *bool `json:"allow_internet_access"`
	Network             struct {
		ingress
		egress
		AllowPublicTraffic   *bool `json:"allowPublicTraffic"`
		ExposeLocalhostPorts *bool `json:"exposeLocalhostPorts"`
	} `json:"network"`
	PausedRetention retentionField `json:"pausedRetentionSeconds"`
	VolumeMounts    any            `json:"volumeMounts"`
	IAM             any            `json:"iam"`
	MCP             map[string]any `json:"mcp"`
}

func (r *newSandbox) check() error {
	switch {
	case r.TemplateID == "" && r.Image == "":
		return invalid("templateID is required; the built-in template is \"base\"")
	case r.Image != "" && r.TemplateID != "" && r.TemplateID != template.Base: // which the SDKs send unasked
		return invalid("a sandbox starts from an image or from a template, and this request names both")
	case !or(r.AutoPauseMemory, true) && (!or(r.AutoPause, false) || r.AutoResume.Enabled):
		return invalid("autoPauseMemory: false needs autoPause: true, and cannot go with autoResume")
	}
	for _, field := range []struct {
		name string
		set  bool
	}{
		{"volumeMounts", !isEmpty(r.VolumeMounts)},
		{"iam", !isEmpty(r.IAM)},
		{"mcp", r.MCP != nil}, // even with no servers, the SDKs go on to start a gateway
	} {
		if field.set {
			return unsupported(field.name)
		}
	}
	if r.AutoResume.Enabled && !or(r.AutoPause, true) {
		return invalid("autoResume cannot go with autoPause: false")
	}
	return errors.Join(r.Network.ingress.check(), r.Network.egress.check(), checkMetadata(r.Metadata), checkEnv(r.EnvVars))
}

// readMetadata takes the choices that the SDKs can send only as metadata.
func (r *newSandbox) readMetadata() error {
	var retention *int
	numbers := map[string]**int{
		"aenv.cpuCount": &r.CPUCount, "aenv.memoryMB": &r.MemoryMB, "aenv.diskSizeMB": &r.DiskSizeMB, retentionKey: &retention,
		sendLimitKey: &r.Network.SendLimitMbps, receiveLimitKey: &r.Network.ReceiveLimitMbps,
	}
	for key, value := range r.Metadata {
		switch field := numbers[key]; {
		case key == "aenv.image" && value == "":
			return invalid("the metadata key aenv.image is empty")
		case key == "aenv.image":
			r.Image = value
		case field != nil:
			n, err := strconv.Atoi(strings.TrimSpace(value))
			if err != nil {
				return invalid("the metadata key %s must be a whole number, not %.100q", key, value)
			}
			*field = &n
		case strings.HasPrefix(key, "aenv."):
			return invalid("the metadata key %.100q is reserved; aenv knows aenv.image, %s", key, strings.Join(slices.Sorted(maps.Keys(numbers)), ", "))
		}
	}
	if retention != nil {
		return r.PausedRetention.setFromMetadata(*retention)
	}
	return nil
}

func checkMetadata(metadata map[string]string) error {
	size := 0
	for key, value := range metadata {
		size += len(key) + len(value)
	}
	if size > maxMetadata {
		return invalid("metadata is %d bytes, and the limit is %d", size, maxMetadata)
	}
	return nil
}

func checkEnv(env map[string]string) error {
	if err := api.CheckEnv(env); err != nil {
		return invalid("envVars %v", err)
	}
	return nil
}

func (r *newSandbox) options(autoPause bool, retention time.Duration, rates sandbox.Rates) sandbox.Options {
	return sandbox.Options{
		Metadata:          r.Metadata,
		AutoPause:         or(r.AutoPause, autoPause || r.AutoResume.Enabled),
		AutoResume:        r.AutoResume.Enabled,
		Retention:         r.PausedRetention.or(retention),
		AutoPauseDiskOnly: !or(r.AutoPauseMemory, true),
		Private:           !or(r.Network.AllowPublicTraffic, true),
		HideLoopback:      !or(r.Network.ExposeLocalhostPorts, true),
		MaskHost:          r.Network.MaskRequestHost,
		HTTPSPorts:        r.Network.ports(),
		Egress:            r.Network.over(rates, r.AllowInternetAccess),
	}
}
