package notify

import (
	"errors"
	"net/smtp"
	"net/textproto"
	"slices"
	"strings"
)

// authenticate performs SMTP AUTH. It redacts the password in the error, because a server that
// does not implement AUTH may echo the command.
func (m Mail) authenticate(client *smtp.Client, host string) error {
	err := client.Auth(m.selectAuth(client, host))
	if reply, isSMTPReply := errors.AsType[*textproto.Error](err); isSMTPReply {
		sent := credentials{definite: []string{m.Password, encodeBase64(m.Password), encodeBase64("\x00" + m.Username + "\x00" + m.Password)}}
		reply.Msg = sent.redactResponse(reply.Msg)
	}
	return err
}

// selectAuth returns the first of PLAIN, LOGIN and CRAM-MD5 that the server advertises.
func (m Mail) selectAuth(client *smtp.Client, host string) smtp.Auth {
	_, parameters := client.Extension("AUTH")
	mechanisms := strings.Fields(strings.ToUpper(parameters))
	plain := smtp.PlainAuth("", m.Username, m.Password, host)
	switch {
	case slices.Contains(mechanisms, "PLAIN"):
		return plain
	case slices.Contains(mechanisms, "LOGIN"):
		return &loginAuth{plain, []string{m.Username, m.Password}}
	case slices.Contains(mechanisms, "CRAM-MD5"):
		return smtp.CRAMMD5Auth(m.Username, m.Password)
	}
	return plain // The server's error reply will give the reason.
}

// loginAuth implements AUTH LOGIN, in which the server prompts for the username and then the password.
type loginAuth struct {
	plain     smtp.Auth // its Start rejects connections that are unsafe for a password
	responses []string
}

func (a *loginAuth) Start(server *smtp.ServerInfo) (string, []byte, error) {
	_, _, err := a.plain.Start(server)
	return "LOGIN", nil, err
}

func (a *loginAuth) Next(_ []byte, more bool) ([]byte, error) {
	if !more {
		return nil, nil
	}
	if len(a.responses) == 0 {
		return nil, errors.New("AUTH LOGIN: unexpected challenge after the username and the password")
	}
	response := a.responses[0]
	a.responses = a.responses[1:]
	return []byte(response), nil
}
