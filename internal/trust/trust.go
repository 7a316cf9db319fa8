// Package trust derives, from the one secret that a cluster's processes share, all that they prove themselves with.
//
// Each holds the same Ed25519 key, and a TLS peer is trusted if it has that key too. So there is
// no authority to run and nothing expires. A server also has a name, and answers to no other,
// so that a node which is given another's old address is not taken for it.
package trust

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"math/big"
	"os"
	"strings"

	"agentenv/internal/text"
)

// MinLength is that of the shortest secret, in bytes.
const MinLength = 32

// ErrStranger means that the other side has another secret.
var ErrStranger = errors.New("it has another cluster secret")

// Secret is a cluster's. It is safe for concurrent use.
type Secret struct {
	text        string
	operatorKey string
	public      ed25519.PublicKey
	certificate tls.Certificate
	box         cipher.AEAD
}

// Load reads a secret from a file, without the space around it.
func Load(path string) (*Secret, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("read the cluster secret: %w", err)
	}
	s, err := New(strings.TrimSpace(text.Decode(data)))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return s, nil
}

// New derives a secret's keys.
func New(secret string) (*Secret, error) {
	if len(secret) < MinLength {
		return nil, fmt.Errorf("a cluster secret needs at least %d characters, and this has %d; `openssl rand -hex 32` makes one", MinLength, len(secret))
	}
	keys, err := hkdf.Key(sha256.New, []byte(secret), nil, "aenv cluster 1", 32+32+20)
	if err != nil {
		return nil, err
	}
	private := ed25519.NewKeyFromSeed(keys[:32])
	s := &Secret{text: secret, public: private.Public().(ed25519.PublicKey), operatorKey: "e2b_" + hex.EncodeToString(keys[64:])}
	blank := &x509.Certificate{SerialNumber: big.NewInt(1)}
	der, err := x509.CreateCertificate(nil, blank, blank, s.public, private)
	if err != nil {
		return nil, err
	}
	s.certificate = tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private}
	block, err := aes.NewCipher(keys[32:64])
	if err == nil {
		s.box, err = cipher.NewGCMWithRandomNonce(block)
	}
	return s, err
}

// GobEncode lets the secret be handed to another of a node's processes.
func (s *Secret) GobEncode() ([]byte, error) { return []byte(s.text), nil }

// GobDecode undoes GobEncode.
func (s *Secret) GobDecode(data []byte) error {
	decoded, err := New(string(data))
	if err == nil {
		*s = *decoded
	}
	return err
}

// Equal reports whether other is the same secret.
func (s *Secret) Equal(other *Secret) bool { return s.public.Equal(other.public) }

// OperatorKey is the cluster's API key. The secret cannot be had from it.
func (s *Secret) OperatorKey() string { return s.operatorKey }

func (s *Secret) config() *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{s.certificate}, SessionTicketsDisabled: true,
		CurvePreferences: []tls.CurveID{tls.X25519},
		VerifyConnection: func(c tls.ConnectionState) error {
			if len(c.PeerCertificates) == 0 || !s.public.Equal(c.PeerCertificates[0].PublicKey) {
				return ErrStranger
			}
			return nil
		},
	}
}

// Server admits the clients that have the secret and ask for name.
func (s *Secret) Server(name string) *tls.Config {
	c := s.config()
	c.ClientAuth = tls.RequireAnyClientCert
	c.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		if hello.ServerName != name {
			return nil, fmt.Errorf("the client wants %.40q, and this is %s", hello.ServerName, name)
		}
		return nil, nil //nolint:nilnil // which keeps this configuration
	}
	return c
}

// Client connects to the server of that name, if it has the secret.
func (s *Secret) Client(name string) *tls.Config {
	c := s.config()
	c.ServerName, c.InsecureSkipVerify = name, true // VerifyConnection stands in
	return c
}

// Seal encrypts data that is to be stored where others can read or write. It opens only with the same label.
func (s *Secret) Seal(data []byte, label string) []byte {
	return s.box.Seal(nil, nil, data, []byte(label))
}

// Open undoes Seal.
func (s *Secret) Open(sealed []byte, label string) ([]byte, error) {
	data, err := s.box.Open(nil, nil, sealed, []byte(label))
	if err != nil {
		return nil, errors.New("it is damaged, or was sealed with another cluster secret")
	}
	return data, nil
}
