// Package testcert provides matching client and server TLS configurations for tests. The
// self-signed certificate is generated once per process, and is valid for both client and
// server authentication.
package testcert

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"net"
	"sync"
	"time"
)

// Name is the certificate's common name and DNS name. It also covers the
// loopback addresses.
const Name = "localhost"

var getCertificate = sync.OnceValue(func() tls.Certificate {
	seed := make([]byte, ed25519.SeedSize)
	rand.Read(seed)
	privateKey := ed25519.NewKeyFromSeed(seed)
	template := &x509.Certificate{
		Subject:     pkix.Name{CommonName: Name},
		DNSNames:    []string{Name},
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1), net.IPv6loopback},
		NotAfter:    time.Date(2200, 1, 1, 0, 0, 0, 0, time.UTC), // fixed, because time.Now may be simulated
	}
	der := must(x509.CreateCertificate(rand.Reader, template, template, privateKey.Public(), privateKey))
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: privateKey, Leaf: must(x509.ParseCertificate(der))}
})

// Server returns a new configuration that presents the certificate, and has it in ClientCAs.
func Server() *tls.Config {
	return &tls.Config{Certificates: []tls.Certificate{getCertificate()}, ClientCAs: newCertPool()}
}

// Client returns a new configuration that trusts the certificate for Name. It offers only
// X25519, the fastest key exchange, to keep tests fast.
func Client() *tls.Config {
	return &tls.Config{RootCAs: newCertPool(), ServerName: Name, CurvePreferences: []tls.CurveID{tls.X25519}}
}

func newCertPool() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AddCert(getCertificate().Leaf)
	return pool
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
