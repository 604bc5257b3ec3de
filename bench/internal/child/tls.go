package child

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
)

// TLSConfig returns a server configuration with a new self-signed certificate.
func TLSConfig() *tls.Config {
	public, private, err := ed25519.GenerateKey(nil)
	Check(err)
	template := &x509.Certificate{}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	Check(err)
	return &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}}}
}
