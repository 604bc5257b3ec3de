// Package netconfig validates and converts the connection settings that the HTTP, TCP, DNS and
// SMTP clients have in common: addresses, host names and CA files.
package netconfig

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"os"

	"golang.org/x/net/idna"
)

// ValidateAddress returns an error, which names the configuration key, unless address is host:port.
func ValidateAddress(key, address string) error {
	_, port, err := net.SplitHostPort(address)
	if err == nil {
		_, err = net.LookupPort("tcp", port)
	}
	if err != nil || port == "" {
		return fmt.Errorf("%s must be host:port, not %q", key, address)
	}
	return nil
}

// idnaProfile is the IDNA lookup profile, except that it allows the underscores of service names.
var idnaProfile = idna.New(idna.MapForLookup(), idna.StrictDomainName(false), idna.CheckHyphens(false))

// ToASCII converts a host name to the form that DNS and TLS use: lower case, with international
// labels in Punycode. If the conversion fails, it returns name unchanged, and the lookup reports the error.
func ToASCII(name string) string {
	ascii, err := idnaProfile.ToASCII(name)
	if err != nil {
		return name
	}
	return ascii
}

// LoadTLSConfig returns a configuration that trusts the certificates in the PEM file caFile, or
// the system's roots if caFile is empty.
func LoadTLSConfig(caFile string) (*tls.Config, error) {
	if caFile == "" {
		return new(tls.Config), nil
	}
	pem, err := os.ReadFile(caFile)
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(pem) {
		return nil, fmt.Errorf("ca file %s contains no PEM certificate", caFile)
	}
	return &tls.Config{RootCAs: roots}, nil
}
