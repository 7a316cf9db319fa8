package image

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"agentenv/image/imagetest"
)

func basic(user, password string) string {
	return base64.StdEncoding.EncodeToString([]byte(user + ":" + password))
}

func dockerConfig(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "config.json")
	must(t, os.WriteFile(path, []byte(content), 0o600))
	t.Setenv("DOCKER_CONFIG", filepath.Dir(path))
	return path
}

func decodeCredentials(t *testing.T, body string) (c *Credentials) {
	must(t, json.Unmarshal([]byte(body), &c))
	return c
}

func TestCheck(t *testing.T) {
	must(t, (*Credentials)(nil).Check())
	for body, word := range map[string]string{
		`{}`: "registry, aws or gcp",
		`{"type": "registry", "password": "s3cr3t"}`:                                                        "username",
		`{"type": "gcp", "serviceAccountJson": "s3cr3t"}`:                                                   "serviceAccountJson",
		`{"type": "aws", "awsAccessKeyId": "a", "awsSecretAccessKey": "s3cr3t", "awsRegion": "a.example/"}`: "awsRegion",
	} {
		fails(t, decodeCredentials(t, body).Check(), ErrInvalid, word)
	}
	if printed := fmt.Sprintf("%v %+v", login, *login); strings.Contains(printed, secret) {
		t.Errorf("printed as %s", printed)
	}
}

func TestBasicAuth(t *testing.T) {
	r := imagetest.StartPrivateRegistry(t, "me", secret)
	ref := r.Push(t, "app", app).Ref
	holds(t, app)(pull(t, ref, login))
	holds(t, app)(Registries{Mirrors: map[string]string{r.Host: "http://" + r.Host}}.Open(t.Context(), ref, login))
	_, err := pull(t, ref, nil)
	fails(t, err, ErrDenied, ref, "wants credentials")

	dockerConfig(t, fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, r.Host, basic("me", secret)))
	holds(t, app)(pull(t, ref, nil))
	_, err = pull(t, ref, &Credentials{Type: "registry", Username: "me", Password: secret + "x"})
	fails(t, err, ErrDenied, ref, "refused the credentials")

	t.Run("a mirror has its own login", func(t *testing.T) {
		holds(t, app)(Registries{Mirrors: map[string]string{"registry.example": r.Host}}.Open(t.Context(), "registry.example/app", nil))
	})
	t.Run("a redirect takes none along", func(t *testing.T) {
		var served atomic.Bool
		storage := front(t, r, func(w http.ResponseWriter, req *http.Request, next http.Handler) {
			if served.Store(true); req.Header.Get("Authorization") != "" {
				t.Error("another host got the credentials")
			}
			req.SetBasicAuth("me", secret)
			next.ServeHTTP(&cutter{ResponseWriter: w, left: 400_000}, req)
		})
		holds(t, app)(pull(t, front(t, r, func(w http.ResponseWriter, req *http.Request, next http.Handler) {
			if strings.Contains(req.URL.Path, "/blobs/") {
				http.Redirect(w, req, "http://"+storage+req.URL.Path, http.StatusTemporaryRedirect)
			} else {
				next.ServeHTTP(w, req)
			}
		})+"/app", login))
		if !served.Load() {
			t.Error("no redirect was followed")
		}
	})
}

func TestBearerAuth(t *testing.T) {
	r := imagetest.StartRegistry(t)
	r.Push(t, "app", app)
	r.Push(t, "public", app)
	var serial atomic.Int32 // a token is good for one request
	host := front(t, r, func(w http.ResponseWriter, req *http.Request, next http.Handler) {
		token := fmt.Sprint("token", serial.Load())
		_, password, _ := req.BasicAuth()
		switch {
		case req.Header.Get("Authorization") == "Bearer "+token:
			serial.Add(1)
			next.ServeHTTP(&cutter{ResponseWriter: w, left: 400_000}, req)
		case req.URL.Path != "/token":
			w.Header().Set("WWW-Authenticate", `Bearer realm="http://`+req.Host+`/token",service="test"`)
			w.WriteHeader(http.StatusUnauthorized)
		case req.FormValue("scope") == "repository:public:pull", password == secret, req.FormValue("refresh_token") == secret:
			fmt.Fprintf(w, `{"token": %q}`, token)
		case password == "s3cr3t, oddly":
			fmt.Fprintf(w, `{"unknown": %q}`, password)
		default:
			http.Error(w, "bad password "+password, http.StatusUnauthorized)
		}
	})
	holds(t, app)(pull(t, host+"/public", nil))
	holds(t, app)(pull(t, host+"/app", login))
	_, err := pull(t, host+"/app", nil)
	fails(t, err, ErrDenied, "wants credentials")
	_, err = pull(t, host+"/app", &Credentials{Type: "registry", Username: "me", Password: "s3cr3t, but wrong"})
	fails(t, err, ErrDenied, "refused")
	_, err = pull(t, host+"/app", &Credentials{Type: "registry", Username: "me", Password: "s3cr3t, oddly"})
	fails(t, err, nil, "no token")

	dockerConfig(t, fmt.Sprintf(`{"auths": {%q: {"identitytoken": %q}}}`, host, secret))
	holds(t, app)(pull(t, host+"/app", nil))
}

func TestGCP(t *testing.T) {
	const key = `{"type": "service_account"}`
	ref := imagetest.StartPrivateRegistry(t, "_json_key", key).Push(t, "app", app).Ref
	holds(t, app)(pull(t, ref, decodeCredentials(t, fmt.Sprintf(`{"type": "gcp", "serviceAccountJson": %q}`, "\ufeff"+key))))
}

func TestECR(t *testing.T) {
	ref := imagetest.StartPrivateRegistry(t, "AWS", secret).Push(t, "app", app).Ref
	signed := regexp.MustCompile(`^AWS4-HMAC-SHA256 Credential=KEY/\d{8}/eu-west-1/ecr/aws4_request, SignedHeaders=\S*x-amz-target, Signature=[0-9a-f]{64}$`)
	var throttled atomic.Bool
	amazon := serve(t, http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		switch {
		case !throttled.Swap(true):
			http.Error(w, `{"__type": "ThrottlingException"}`, http.StatusBadRequest)
		case req.Method != http.MethodPost || !strings.HasSuffix(req.Header.Get("X-Amz-Target"), ".GetAuthorizationToken"):
			http.NotFound(w, req)
		case !signed.MatchString(req.Header.Get("Authorization")):
			http.Error(w, `{"__type": "UnrecognizedClientException", "message": "s3cr3t"}`, http.StatusBadRequest)
		default:
			fmt.Fprintf(w, `{"authorizationData": [{"authorizationToken": %q}]}`, basic("AWS", secret))
		}
	}))
	defer func(was func(string) endpoint) { ecrEndpoint = was }(ecrEndpoint)
	ecrEndpoint = func(string) endpoint { return endpointOf(amazon) }

	creds := decodeCredentials(t, `{"type": "aws", "awsAccessKeyId": "KEY", "awsSecretAccessKey": "s3cr3t", "awsRegion": "eu-west-1"}`)
	holds(t, app)(pull(t, ref, creds))
	creds.AWSAccessKeyID = "OTHER"
	_, err := pull(t, ref, creds)
	fails(t, err, ErrDenied, ref, "UnrecognizedClientException")
}

func TestLocalCredentials(t *testing.T) {
	finds := func(ref string, want *Credentials) {
		t.Helper()
		if got, err := LocalCredentials(ref); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %#v, %v", ref, got, err)
		}
	}
	finds("ubuntu", nil)
	file := fmt.Sprintf("{\n\"auths\": {\n\"https://index.docker.io/v1/\": {\"auth\": %q},\n\"https://a.example\": {\"auth\": %[1]q}}}\n", basic("me", secret))
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(file)
	must(t, err)
	for _, saved := range []string{file, "\ufeff" + strings.ReplaceAll(file, "\n", "\r\n"), wide} {
		dockerConfig(t, saved)
		finds("ubuntu", login)
		finds("a.example/app", login)
		finds("b.example/app", nil)
	}

	for content, where := range map[string]string{
		"\ufeff{\r\n\"auths\": {},\r\ns3cr3t\r\n}":                 ":3: not valid JSON",
		"{\n\"auths\": {":                                          ":2: not valid JSON",
		"{\n\"auths\": \"s3cr3t\"}":                                ":2: auths has the wrong type",
		"{\"auths\": {\n\"a.example\": {\n\"auth\": \"s3cr3t\"}}}": ":3: the auth of a.example",
	} {
		path := dockerConfig(t, content)
		_, err := LocalCredentials("ubuntu")
		fails(t, err, ErrInvalid, path+where)
	}

	bin := t.TempDir()
	t.Setenv("PATH", bin)
	must(t, os.WriteFile(filepath.Join(bin, "docker-credential-test"), []byte(`#!/bin/sh
read -r host
case $host in
a.example) echo '{"Username": "me", "Secret": "`+secret+`"}' ;;
b.example) echo s3cr3t; exit 1 ;;
*) echo credentials not found in native keychain; exit 1 ;;
esac
`), 0o700))
	dockerConfig(t, `{"credsStore": "test", "credHelpers": {"c.example": "absent"}}`)
	finds("a.example/app", login)
	finds("ubuntu", nil)
	_, err = LocalCredentials("b.example/app")
	fails(t, err, ErrDenied, "docker-credential-test failed")
	_, err = LocalCredentials("c.example/app")
	fails(t, err, ErrDenied, "docker-credential-absent", "PATH")
}
