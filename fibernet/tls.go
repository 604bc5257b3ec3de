package fibernet

import (
	"crypto/tls"
	"errors"
	"net"

	"github.com/bartender/bartender"
)

// ListenTLS is Listen for TLS connections. Handshakes and cfg's callbacks run off the
// loop, and each handshake has a timeout of 10 s. Renegotiation is not supported.
func ListenTLS(c *bartender.Context, network, address string, cfg *tls.Config) (*Listener, error) {
	if err := checkServerConfig(cfg); err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	l, err := Listen(c, network, address)
	if err == nil {
		err = l.UseTLS(cfg)
	}
	return l, err
}

// UseTLS enables TLS for the connections that l accepts from now on. It is for a Listener
// from AdoptListener or ServeCores.
func (l *Listener) UseTLS(cfg *tls.Config) error {
	if err := checkServerConfig(cfg); err != nil {
		return l.sock.wrapError("listen", err)
	}
	return l.sock.doOnLoop("listen", func() error {
		l.tls = cfg
		return nil
	})
}

func checkServerConfig(cfg *tls.Config) error {
	if cfg == nil || len(cfg.Certificates) == 0 && cfg.GetCertificate == nil && cfg.GetConfigForClient == nil {
		return errors.New("the tls.Config has no Certificates, GetCertificate or GetConfigForClient")
	}
	return nil
}

// DialTLS is Dial followed by a TLS handshake. cfg may be nil, and its
// ServerName defaults to the host in address. Can wait.
func DialTLS(c *bartender.Context, network, address string, cfg *tls.Config) (*Conn, error) {
	return Dialer{}.DialTLS(c, network, address, cfg)
}

// DialTLS is the function DialTLS with d's settings. Can wait.
func (d Dialer) DialTLS(c *bartender.Context, network, address string, cfg *tls.Config) (*Conn, error) {
	cfg = cfg.Clone()
	if cfg == nil {
		cfg = new(tls.Config)
	}
	if cfg.ServerName == "" {
		cfg.ServerName, _, _ = net.SplitHostPort(address)
	}
	conn, err := d.Dial(c, network, address)
	if err != nil {
		return nil, err
	}
	if err := conn.StartTLSClient(cfg); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}

// StartTLSServer flushes, upgrades c to TLS as the server, and waits for the handshake.
// Input that is already buffered is treated as the start of the handshake, which prevents
// plaintext injection. Can wait.
func (c *Conn) StartTLSServer(cfg *tls.Config) error {
	if err := checkServerConfig(cfg); err != nil {
		return c.sock.wrapError("handshake", err)
	}
	return c.upgradeToTLS(serverRole, cfg)
}

// StartTLSClient is StartTLSServer for the client. Can wait.
func (c *Conn) StartTLSClient(cfg *tls.Config) error {
	if cfg == nil {
		return c.sock.wrapError("handshake", errors.New("nil tls.Config"))
	}
	return c.upgradeToTLS(clientRole, cfg)
}

func (c *Conn) upgradeToTLS(role tlsRole, cfg *tls.Config) error {
	if !c.sock.onLoop() {
		return c.sock.callOnLoopErr("handshake", func() error { return c.upgradeToTLS(role, cfg) })
	}
	err := c.Flush()
	if err == nil {
		err = c.beginRead()
	}
	if err != nil {
		return c.sock.wrapError("handshake", err)
	}
	if c.tls() != nil {
		c.sock.unlock(dirRead)
		return c.sock.wrapError("handshake", errors.New("the connection uses TLS already"))
	}
	c.startHandshake(role, cfg)
	return c.Handshake()
}

// Handshake waits until the TLS handshake has finished, and returns its error. The read
// deadline applies. Without TLS it returns nil. Can wait.
func (c *Conn) Handshake() error {
	if !c.sock.onLoop() {
		return c.sock.callOnLoopErr("handshake", c.Handshake)
	}
	err := c.sock.beginCall(dirRead)
	for err == nil && c.isHandshaking() {
		err = c.sock.waitForStateChange(dirRead)
	}
	if t := c.tls(); err == nil && t != nil && t.state == tlsFailed {
		err = c.sock.firstError(dirRead)
	}
	return c.sock.wrapError("handshake", err)
}

// TLS returns the negotiated connection state, or nil unless a handshake has succeeded.
func (c *Conn) TLS() (state *tls.ConnectionState) {
	c.sock.mustDoOnLoop(func() {
		if t := c.tls(); t != nil && t.state == tlsEstablished {
			state = new(t.conn.ConnectionState())
		}
	})
	return state
}
