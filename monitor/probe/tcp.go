package probe

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"time"

	"github.com/bartender/bartender/monitor"
	"github.com/bartender/bartender/monitor/internal/netconfig"
)

// TCP connects, and optionally sends a request and checks the start of the response.
type TCP struct {
	Address string // host:port, or a Unix socket: a path with a / in it, or unix:PATH
	Send    string // written after connecting
	Expect  string // the expected prefix of the response

	TLS        bool          // use TLS; the fields below require it
	ServerName string        // the name to verify in the certificate; default the host of Address
	CA         string        // a PEM file to trust instead of the system's roots
	Insecure   bool          // skip verification of the certificate's issuer and host name
	CertExpiry time.Duration // see [HTTP].CertExpiry
}

// parseAddress returns the arguments for Dial, and the host name if t.Address has one.
func (t TCP) parseAddress() (network, address, host string) {
	host, port, err := net.SplitHostPort(t.Address)
	path, prefixed := strings.CutPrefix(t.Address, "unix:")
	isPort := strings.Trim(path, "0123456789") == ""
	if prefixed && !isPort || strings.Contains(path, "/") {
		return "unix", strings.TrimPrefix(path, "//"), ""
	}
	if err != nil {
		return "tcp", t.Address, ""
	}
	host = hostToASCII(host)
	return "tcp", net.JoinHostPort(host, port), host
}

// hostToASCII is netconfig.ToASCII, except that it returns an IPv6 address and its zone unchanged.
func hostToASCII(host string) string {
	if strings.Contains(host, ":") {
		return host
	}
	return netconfig.ToASCII(host)
}

// Validate checks the address and the TLS settings.
func (t TCP) Validate() error {
	network, _, host := t.parseAddress()
	switch {
	case strings.Contains(t.Address, "://") && !strings.HasPrefix(t.Address, "unix:"):
		return fmt.Errorf("address must be host:port, not the URL %q", t.Address)
	case !t.TLS && (t.ServerName != "" || t.CA != "" || t.Insecure || t.CertExpiry != 0):
		return errors.New("server_name, ca, insecure and cert_expiry need tls: true")
	}
	if network == "tcp" {
		if err := netconfig.ValidateAddress("address", t.Address); err != nil {
			return err
		}
	}
	if t.TLS && !t.Insecure && t.ServerName == "" && host == "" {
		return errors.New("server_name is required, since the address names no host")
	}
	return validateTLS(t.CA, t.CertExpiry)
}

// Check connects, writes Send, and reads at most len(Expect) bytes.
func (t TCP) Check(ctx context.Context) monitor.Result {
	network, address, host := t.parseAddress()
	socket, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil {
		return monitor.Failed(netconfig.DescribeEOF(err))
	}
	defer socket.Close()
	defer context.AfterFunc(ctx, func() { socket.Close() })()
	conn := socket
	var certs []*x509.Certificate
	if t.TLS {
		tlsConn, err := t.handshakeTLS(socket, host)
		if err != nil {
			return monitor.Failed(netconfig.DescribeEOF(err))
		}
		defer tlsConn.Close()
		conn = tlsConn
		certs = append(certs, findLimitingCertificate(new(tlsConn.ConnectionState())))
	}
	if err := t.sendAndExpect(conn); err != nil {
		return monitor.Failed(netconfig.DescribeEOF(err))
	}
	return evaluateCertificates(certs, t.CertExpiry, "connected")
}

func (t TCP) handshakeTLS(socket net.Conn, host string) (*tls.Conn, error) {
	config, err := netconfig.LoadTLSConfig(t.CA)
	if err != nil {
		return nil, err
	}
	config.ServerName = cmp.Or(hostToASCII(t.ServerName), host)
	config.InsecureSkipVerify = t.Insecure
	conn := tls.Client(socket, config)
	return conn, conn.Handshake()
}

func (t TCP) sendAndExpect(conn net.Conn) error {
	if t.Send != "" {
		if _, err := io.WriteString(conn, t.Send); err != nil {
			return err
		}
	}
	buf := make([]byte, len(t.Expect))
	for remaining := t.Expect; remaining != ""; {
		n, err := conn.Read(buf[:len(remaining)])
		if string(buf[:n]) != remaining[:n] {
			return fmt.Errorf("the reply does not begin with %q", t.Expect)
		}
		remaining = remaining[n:]
		if err != nil && remaining != "" {
			return fmt.Errorf("waiting for %q: %w", t.Expect, err)
		}
	}
	return nil
}
