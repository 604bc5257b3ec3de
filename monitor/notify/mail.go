package notify

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"math"
	"mime"
	"mime/quotedprintable"
	"net"
	"net/mail"
	"net/smtp"
	"net/textproto"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/bartender/bartender/monitor"
	"github.com/bartender/bartender/monitor/internal/netconfig"
)

// Mail sends notices as plain text through an SMTP server. The messages about
// one incident form a thread.
type Mail struct {
	Server             string // host:port
	From               string
	To                 []string // if the server rejects some, the others receive the mail with a note that lists them
	Username, Password string   // for AUTH PLAIN, LOGIN or CRAM-MD5, as advertised; require TLS or a server on localhost

	// TLS is "starttls", "implicit" or "none". The default is implicit on port
	// 465, none for a server on loopback, and otherwise starttls, which is then required.
	TLS string
	CA  string // a PEM file to trust instead of the system's roots
}

// Validate checks the server, the addresses, the credentials and the TLS settings.
func (m Mail) Validate() error {
	if !slices.Contains([]string{"", "starttls", "implicit", "none"}, m.TLS) {
		return fmt.Errorf("tls %q is not starttls, implicit or none", m.TLS)
	}
	if (m.Username == "") != (m.Password == "") {
		return errors.New("username and password must be set together")
	}
	host, _, _ := net.SplitHostPort(m.Server)
	if m.Username != "" && m.tlsMode() == "none" && !slices.Contains([]string{"localhost", "127.0.0.1", "::1"}, host) {
		return fmt.Errorf("password cannot be sent without TLS to server %q, which is not localhost", m.Server)
	}
	_, _, addressErr := m.parseAddresses()
	_, caErr := netconfig.LoadTLSConfig(m.CA)
	return cmp.Or(netconfig.ValidateAddress("server", m.Server), addressErr, caErr)
}

func (m Mail) parseAddresses() (from *mail.Address, to []*mail.Address, err error) {
	if len(m.To) == 0 || m.From == "" {
		return nil, nil, errors.New("from and to are required")
	}
	from, err = mail.ParseAddress(m.From)
	if err != nil {
		return nil, nil, fmt.Errorf("from: %w", err)
	}
	to, err = mail.ParseAddressList(strings.Join(m.To, ", "))
	if err != nil {
		return nil, nil, fmt.Errorf("to: %w", err)
	}
	return from, to, nil
}

func (m Mail) tlsMode() string {
	switch host, port, _ := net.SplitHostPort(m.Server); {
	case m.TLS != "":
		return m.TLS
	case port == "465":
		return "implicit"
	case host == "localhost" || net.ParseIP(host).IsLoopback():
		return "none"
	}
	return "starttls"
}

// Do sends n.
func (m Mail) Do(ctx context.Context, n monitor.Notice) error {
	return m.Digest(ctx, []monitor.Notice{n})
}

// ForPeople returns true.
func (Mail) ForPeople() bool { return true }

// Only returns a copy of m that sends only to recipient, or nil if recipient is not in m.To.
func (m Mail) Only(recipient string) monitor.Action {
	_, to, _ := m.parseAddresses()
	i := slices.IndexFunc(to, func(a *mail.Address) bool { return a.Address == recipient })
	if i < 0 {
		return nil
	}
	m.To = []string{to[i].String()}
	return m
}

// Digest sends the notices in one message. If only some recipients get it, the
// error is a [*monitor.DeliveryError] that lists the others.
func (m Mail) Digest(ctx context.Context, notices []monitor.Notice) error {
	return netconfig.DescribeEOF(m.sendMessage(ctx, notices))
}

func (m Mail) sendMessage(ctx context.Context, notices []monitor.Notice) error {
	from, to, err := m.parseAddresses()
	if err != nil {
		return err
	}
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", m.Server)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	client, err := m.startSession(conn)
	if err != nil {
		return err
	}
	if err := client.Mail(from.Address); err != nil {
		return fmt.Errorf("from %s: %w", from.Address, err)
	}
	rejected, err := sendRecipients(client, to)
	if err != nil {
		return err
	}
	w, err := client.Data()
	if err != nil {
		return err // The server has not seen the content, so it did not refuse that.
	}
	if err := writeMessage(w, from, to, rejected, notices); err != nil {
		return err
	}
	if err := w.Close(); err != nil {
		return classifyDataError(err)
	}
	quitSession(ctx, conn, client)
	if rejected.err != nil {
		return &monitor.DeliveryError{Err: rejected.err, Deferred: rejected.temporary, Undeliverable: rejected.permanent}
	}
	return nil
}

// quitSession sends QUIT. The server has accepted the message, so neither an error nor
// ctx's deadline may fail the delivery: that would cause a duplicate.
func quitSession(ctx context.Context, conn net.Conn, client *smtp.Client) {
	timeout := time.Second
	if deadline, ok := ctx.Deadline(); ok {
		timeout = min(timeout, time.Until(deadline)/4)
	}
	conn.SetDeadline(time.Now().Add(timeout))
	client.Quit()
}

// rejectedRecipients lists the addresses for which the server rejected RCPT.
type rejectedRecipients struct {
	permanent, temporary []string // by the kind of failure
	err                  error    // the joined RCPT errors
}

// sendRecipients sends RCPT for each address in to. It fails only on a connection error or if the
// server rejects all of them, so that one full or deleted mailbox does not block delivery to the
// others.
func sendRecipients(client *smtp.Client, to []*mail.Address) (rejected rejectedRecipients, _ error) {
	for _, a := range to {
		err := client.Rcpt(a.Address)
		if err == nil {
			continue
		}
		rejected.err = errors.Join(rejected.err, fmt.Errorf("to %s: %w", a.Address, err))
		reply, isSMTPReply := errors.AsType[*textproto.Error](err)
		switch {
		case !isSMTPReply:
			return rejected, rejected.err
		case isTemporaryRecipientError(reply):
			rejected.temporary = append(rejected.temporary, a.Address)
		default:
			rejected.permanent = append(rejected.permanent, a.Address)
		}
	}
	if len(rejected.permanent)+len(rejected.temporary) == len(to) {
		return rejected, rejected.err
	}
	return rejected, nil
}

// startSession sends EHLO on conn, and sets up TLS and authentication as configured.
func (m Mail) startSession(conn net.Conn) (*smtp.Client, error) {
	config, err := netconfig.LoadTLSConfig(m.CA)
	if err != nil {
		return nil, err
	}
	config.ServerName, _, _ = net.SplitHostPort(m.Server)
	if m.tlsMode() == "implicit" {
		conn = tls.Client(conn, config)
	}
	client, err := smtp.NewClient(conn, config.ServerName)
	if err != nil {
		return nil, err
	}
	hostname, _ := os.Hostname()
	if err := client.Hello(formatHelloName(hostname, conn.LocalAddr().(*net.TCPAddr).IP)); err != nil {
		return nil, err
	}
	if m.tlsMode() == "starttls" {
		if err := client.StartTLS(config); err != nil {
			return nil, fmt.Errorf("STARTTLS: %w", err)
		}
	}
	if m.Username != "" {
		err = m.authenticate(client, config.ServerName)
	}
	return client, err
}

var fullyQualifiedPattern = regexp.MustCompile(`^([[:alnum:]][[:alnum:]-]*\.)+[[:alpha:]][[:alnum:]-]*$`)

// formatHelloName returns the argument of EHLO, which RFC 5321 requires to be a fully
// qualified domain name or an address literal.
func formatHelloName(hostname string, localIP net.IP) string {
	switch {
	case fullyQualifiedPattern.MatchString(hostname):
		return hostname
	case localIP.To4() != nil:
		return "[" + localIP.String() + "]"
	}
	return "[IPv6:" + localIP.String() + "]"
}

// writeMessage writes the mail's header and body to w. The cause is untrusted text, so it appears
// only in the body.
func writeMessage(w io.Writer, from *mail.Address, to []*mail.Address, rejected rejectedRecipients, notices []monitor.Notice) error {
	n := notices[0]
	var recipients []string
	for _, a := range to {
		recipients = append(recipients, a.String())
	}
	subject := strings.ReplaceAll(mime.QEncoding.Encode("utf-8", formatTitle(notices)), "?= =?", "?=\n =?")
	fmt.Fprintf(w, `From: %s
To: %s
Subject: %s
Date: %s
Message-ID: <%s@barwatch>
References: <%s@barwatch>
Auto-Submitted: auto-generated
MIME-Version: 1.0
Content-Type: text/plain; charset=utf-8
Content-Transfer-Encoding: quoted-printable

`, from, strings.Join(recipients, ",\n "), subject, n.Time.Format(time.RFC1123Z), computeMessageID(notices), n.Incident)
	body := quotedprintable.NewWriter(w)
	fmt.Fprintf(body, "%s\n\n%s\n", formatTitle(notices), plainTextFormatter.formatBody(notices, math.MaxInt))
	if len(notices) == 1 {
		fmt.Fprintf(body, "\nIncident %s, failing since %s.\n", n.Incident, cmp.Or(n.Began, n.Opened).Format(time.RFC1123Z))
	}
	if rejected.permanent != nil {
		fmt.Fprintf(body, "\nThe mail server refused to send this to %s.\n", strings.Join(rejected.permanent, ", "))
	}
	if rejected.temporary != nil {
		fmt.Fprintf(body, "\nThe mail server cannot send this to %s yet.\n", strings.Join(rejected.temporary, ", "))
	}
	return body.Close()
}
