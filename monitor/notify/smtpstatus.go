package notify

import (
	"errors"
	"net/textproto"
	"regexp"
	"slices"
	"strings"

	"github.com/bartender/bartender/monitor"
)

var enhancedStatusPattern = regexp.MustCompile(`^5\.\d{1,3}\.\d{1,3}\b`)

// hasEnhancedStatus reports whether reply begins with one of codes, which are enhanced status
// codes (RFC 3463) such as "5.2.2", or prefixes such as "5.6.".
func hasEnhancedStatus(reply *textproto.Error, codes ...string) bool {
	status := enhancedStatusPattern.FindString(reply.Msg)
	return slices.ContainsFunc(codes, func(code string) bool {
		return status == code || strings.HasSuffix(code, ".") && strings.HasPrefix(status, code)
	})
}

// isTemporaryRecipientError reports whether a reply to RCPT leaves open that the mailbox exists.
func isTemporaryRecipientError(reply *textproto.Error) bool {
	return reply.Code < 500 || reply.Code == 552 || hasEnhancedStatus(reply,
		"5.1.7", "5.1.8", // the sender's address
		"5.2.2", // a full mailbox
		"5.3.",  // the mail system
		"5.4.5", // congestion, and Gmail's sending quota
		"5.5.3", // too many recipients
		"5.7.",  // policy, such as a rate limit or a missing login
	)
}

// classifyDataError returns a DeliveryError if err is a reply that may reject the message's content.
func classifyDataError(err error) error {
	reply, isSMTPReply := errors.AsType[*textproto.Error](err)
	switch {
	case !isSMTPReply || reply.Code < 500:
		return err
	case hasEnhancedStatus(reply, "5.2.3", "5.3.4", "5.6."): // size, or content
		return &monitor.DeliveryError{Err: err, Refused: true}
	case hasEnhancedStatus(reply, "5.2.0", "5.7."): // Servers use these both for spam and for a sending quota.
		return &monitor.DeliveryError{Err: err, MaybeRefused: true}
	case hasEnhancedStatus(reply, "5.1.", "5.2.", "5.3.", "5.4.", "5.5."): // an address, a mailbox, the system, the network or the protocol
		return err
	}
	return &monitor.DeliveryError{Err: err, Refused: slices.Contains([]int{550, 552, 554}, reply.Code)}
}
